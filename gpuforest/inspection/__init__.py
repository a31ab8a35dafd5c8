"""Inspection of a fitted state: SHAP values, quantiles, proximity and out-of-bag results."""
