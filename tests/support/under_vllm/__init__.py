"""Running vLLM, which has an environment of its own: the one that `make vllm` builds."""
