"""Separate two circles with a random-trees embedding, and cluster them by proximity."""

import matplotlib.pyplot as plt
from matplotlib.colors import ListedColormap
from sklearn.cluster import SpectralClustering
from sklearn.datasets import make_circles
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline

from gpuforest import RandomTreesEmbedding

X, y = make_circles(600, factor=0.3, noise=0.05, random_state=0)
X_new, y_new = make_circles(600, factor=0.3, noise=0.05, random_state=1)
embedding = RandomTreesEmbedding(max_depth=8, random_state=0)
colors = ListedColormap(["tab:blue", "tab:orange"])
figure, axes = plt.subplots(1, 3, figsize=(12, 4.6), layout="compressed")

for ax, name, model in (
    (axes[0], "Linear model", LogisticRegression()),
    (axes[1], "Linear model on the embedding", make_pipeline(embedding, LogisticRegression())),
):
    ax.set_title(f"{name}\naccuracy {model.fit(X, y).score(X_new, y_new):.3f}")
    DecisionBoundaryDisplay.from_estimator(
        model, X, response_method="predict", eps=0.3, cmap=colors, alpha=0.2, ax=ax
    )
    ax.scatter(*X_new.T, c=y_new, cmap=colors, s=10)

# Neither the trees nor the clustering use the labels.
clustering = SpectralClustering(2, affinity="precomputed", random_state=0)
clusters = clustering.fit_predict(embedding.proximity(X) ** 6)  # suppress distant pairs
axes[2].scatter(*X.T, c=clusters, cmap=colors, s=10)
rand_index = adjusted_rand_score(y, clusters)
axes[2].set_title(f"Clusters by proximity\nadjusted Rand index {rand_index:.3f}")

for ax in axes:
    ax.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), xticks=[], yticks=[], aspect="equal")
    print(ax.get_title().replace("\n", ": "))
figure.savefig("embedding.png")
print("Wrote embedding.png")
