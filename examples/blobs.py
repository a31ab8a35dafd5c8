"""Compare one tree, a random forest and extra trees on 100 blobs, one class per blob."""

from sklearn.datasets import make_blobs
from sklearn.model_selection import cross_val_score

from gpuforest import DecisionTreeClassifier, ExtraTreesClassifier, RandomForestClassifier

X, y = make_blobs(10_000, 10, centers=100, random_state=0)

for name, model in {
    "one tree": DecisionTreeClassifier(random_state=0),
    "random forest": RandomForestClassifier(10, random_state=0),
    "extra trees": ExtraTreesClassifier(10, random_state=0),
}.items():
    print(f"{name:13}  accuracy {cross_val_score(model, X, y, cv=3).mean():.4f}")
