"""The settings of onnxruntime's providers that an export is run with, by us and by genai."""

CUDA_OPTIONS = {
    "use_tf32": "0",  # or float32 products would keep only 11 bits
    # Flash, memory-efficient or plain attention. cuDNN's builds a plan for each length of prompt.
    "sdpa_kernel": str(1 | 2 | 16),
}
