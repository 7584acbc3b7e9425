"""Running an export on onnxruntime. Nothing here imports the compiler."""
