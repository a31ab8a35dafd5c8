"""Cross-validated accuracy on a CSV file whose last column is the label."""

import argparse

import pandas as pd
from sklearn.datasets import load_wine
from sklearn.model_selection import KFold, cross_val_score

from gpuforest import RandomForestClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="by default, scikit-learn's wine data")
parser.add_argument("--no-header", action="store_true", help="the first line is a row of data")
arguments = parser.parse_args()

if arguments.path:
    frame = pd.read_csv(arguments.path, header=None if arguments.no_header else "infer")
else:
    frame = load_wine(as_frame=True).frame
X, y = frame.iloc[:, :-1], frame.iloc[:, -1]  # strings and missing values need no encoding
print(f"{len(X)} rows, {X.shape[1]} features, {y.nunique()} classes")

for n_trees in (1, 10, 100):
    model = RandomForestClassifier(n_trees, random_state=0)
    scores = cross_val_score(model, X, y, cv=KFold(5, shuffle=True, random_state=0))
    print(f"{n_trees:3} trees: accuracy {scores.mean():.3f} +- {scores.std():.3f}")
