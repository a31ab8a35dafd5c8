import numpy as np
import pytest

from gpuforest import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor
from gpuforest.estimators.inspection import compute_oob_error_curve
from gpuforest.inspection import out_of_bag

X = np.random.default_rng(0).normal(size=(120, 4))
TARGETS = X[:, 0] + X[:, 1] * X[:, 2]
LABELS = np.array(["low", "middle", "high"])[np.digitize(TARGETS, [-0.5, 0.5])]


def compute_squared_error(y_true, predicted):
    return np.mean((y_true - predicted) ** 2)


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (RandomForestRegressor(oob_score=compute_squared_error), TARGETS),
        (RandomForestClassifier(oob_score=True, max_depth=4), LABELS),
        (RandomForestClassifier(oob_score=True, max_depth=3, voting="hard"), LABELS),
        (RandomForestClassifier(oob_score=True), np.column_stack([X[:, 0] > 0, X[:, 1] > 0])),
    ],
)
def test_error_curve_equals_oob_scores_of_refits(device, monkeypatch, model, y):
    monkeypatch.setattr(out_of_bag, "ELEMENTS_PER_BATCH", 400)
    model.set_params(random_state=0, device="cpu")
    scores = np.array([model.set_params(n_estimators=n).fit(X, y).oob_score_ for n in range(1, 8)])
    curve = compute_oob_error_curve(model.set_params(device=device), X, y)
    np.testing.assert_allclose(curve, 1 - scores if model.oob_score is True else scores)


def test_error_curve_on_other_data_raises_value_error():
    model = RandomForestClassifier(3, device="cpu").fit(X, LABELS)
    with pytest.raises(ValueError, match="120 training rows"):
        compute_oob_error_curve(model, X[:50], LABELS[:50])
    with pytest.raises(ValueError, match="none of the model's classes"):
        compute_oob_error_curve(model, X, TARGETS > 0)
    with pytest.raises(ValueError, match="bootstrap=True"):
        compute_oob_error_curve(ExtraTreesRegressor(3, device="cpu").fit(X, TARGETS), X, TARGETS)
