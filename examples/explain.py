"""Explain a forest with intervals, SHAP values and partial dependence. It needs shap."""

import matplotlib.pyplot as plt
import numpy as np
import shap
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from gpuforest import RandomForestRegressor, plot

# Diabetes progression after a year, with strings and missing values added as in a raw CSV file.
X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X["sex"] = X["sex"].map({1: "group 1", 2: "group 2"})
X.loc[::9, "bp"] = np.nan
X, X_new, y, y_new = train_test_split(X, y, random_state=0)

model = RandomForestRegressor(
    200, min_samples_leaf=5, max_features=1 / 3, keep_targets=True, random_state=0
).fit(X, y)
low, median, high = model.predict_quantiles(X_new, [0.1, 0.5, 0.9]).T
print(f"The 80% interval covers {y_new.between(low, high).mean():.2f} of the new rows")

row = X_new[:1]
print(f"First row: {model.predict(row)[0]:.0f}, likely between {low[0]:.0f} and {high[0]:.0f}")
print(f"{'expected':>10} {model.expected_value_:6.1f}")
for name, value in zip(X.columns, model.shap_values(row)[0], strict=True):
    print(f"{name:>10} {value:+6.1f}")

strengths = np.triu(np.abs(model.shap_interaction_values(X_new)).mean(axis=0), 1)
first, second = X.columns[list(np.unravel_index(strengths.argmax(), strengths.shape))]
print(f"Strongest interaction: {first} and {second}")

# With a background, the values explain the difference from the mean prediction on those rows.
explanation = model.explain(X_new, background=X[:100])

figure, axes = plt.subplots(3, 2, figsize=(12, 13), layout="constrained")
(left, right), (middle_left, middle_right), (lower_left, lower_right) = axes
order, positions = np.argsort(median), np.arange(len(median))
left.vlines(positions, low[order], high[order], color="lightsteelblue", label="80% interval")
left.plot(positions, median[order], label="median")
left.plot(positions, y_new.iloc[order], ".", color="black", label="actual")
left.set(xlabel="New rows, by predicted median", ylabel="Progression")
left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
plot.contributions(model, row, top=6, ax=right)
shap.plots.beeswarm(explanation, ax=middle_left, plot_size=None, show=False)
shap.plots.scatter(explanation[:, first], color=explanation[:, second], ax=middle_right, show=False)
plot.partial_dependence(model, X_new, first, kind="both", ax=lower_left)
plot.partial_dependence(model, X_new, [first, second], ax=lower_right)
figure.savefig("explain.png")
print("Wrote explain.png")
