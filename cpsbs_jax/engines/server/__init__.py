"""The engine for a model in vLLM, SGLang or llama.cpp. It needs only the tokenizer."""
