"""Conversion of a fitted state to text, ONNX and Treelite, and to and from scikit-learn."""
