"""SavedModel, ONNX and LiteRT exports. They need TensorFlow, and load only when asked for."""
