"""Train and score a forest on handwritten digits, and compare it with scikit-learn's."""

from time import perf_counter

import sklearn.ensemble
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gpuforest

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
models = {
    "gpuforest": gpuforest.RandomForestClassifier(500, random_state=0),
    "scikit-learn": sklearn.ensemble.RandomForestClassifier(500, random_state=0, n_jobs=-1),
}

print("Warming up; the first run after installing compiles the loops.")
for name, model in models.items():
    model.fit(X[:50], y[:50]).predict(X_test)
    start = perf_counter()
    model.fit(X, y)
    seconds = perf_counter() - start
    device = getattr(model, "device_", "cpu")
    print(
        f"{name:12} on {device:6}  fit {seconds:.2f} s  accuracy {model.score(X_test, y_test):.3f}"
    )
