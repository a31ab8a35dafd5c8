"""Detect outliers around two clusters with gpuforest's and scikit-learn's isolation forests."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn import ensemble
from sklearn.metrics import roc_auc_score

from gpuforest import IsolationForest

rng = np.random.default_rng(0)
clusters = rng.choice([-2, 2], (2100, 1)) + 0.3 * rng.normal(size=(2100, 2))
X_train, regular, outliers = clusters[:2000], clusters[2000:], rng.uniform(-4, 4, (20, 2))
X_new, is_outlier = np.vstack([regular, outliers]), np.arange(120) >= 100
grid = np.stack(np.meshgrid(*2 * [np.linspace(-4.5, 4.5, 120)]), axis=-1)

figure, axes = plt.subplots(1, 2, figsize=(10, 5), sharey=True, layout="constrained")
estimator_classes = {"gpuforest": IsolationForest, "scikit-learn": ensemble.IsolationForest}
for ax, (name, estimator_class) in zip(axes, estimator_classes.items(), strict=True):
    model = estimator_class(contamination=0.05, random_state=0).fit(X_train)
    title = f"{name}: AUC {roc_auc_score(is_outlier, -model.score_samples(X_new)):.3f}"
    print(title)
    scores = -model.score_samples(grid.reshape(-1, 2)).reshape(120, 120)
    contours = ax.contourf(*grid.T, scores.T, np.linspace(0.35, 0.8, 10), cmap="Blues", alpha=0.75)
    ax.contour(*grid.T, scores.T, [-model.offset_], colors="black", linewidths=1)
    ax.scatter(*regular.T, s=14, color="white", edgecolor="black", label="new regular rows")
    ax.scatter(*outliers.T, s=36, color="orange", edgecolor="black", label="uniform outliers")
    ax.set(title=title, aspect="equal")

figure.colorbar(contours, ax=axes, shrink=0.8, label="Anomaly score (black line: the threshold)")
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
figure.savefig("outliers.png")
print("Wrote outliers.png")
