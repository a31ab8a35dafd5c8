"""XGBoost configured as a random forest, with about as many leaves as scikit-learn's."""

from typing import Any

import xgboost

_IN_BAG_FRACTION = 0.632  # of distinct rows in a bootstrap sample


class RandomForestRegressor:
    def __init__(self, n_estimators: int, max_depth: int = 0, **params: Any) -> None:
        self.model = xgboost.XGBRegressor(
            n_estimators=1,
            num_parallel_tree=n_estimators,
            max_depth=max_depth,
            learning_rate=1,
            reg_lambda=0,
            subsample=_IN_BAG_FRACTION,
            **params,
        )

    def fit(self, X: Any, y: Any) -> None:
        self.model.fit(X, y)

    def predict(self, X: Any, **options: bool) -> Any:
        return self.model.get_booster().predict(xgboost.DMatrix(X), **options)
