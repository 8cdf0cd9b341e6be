"""The same jobs in other libraries: PyTorch, OpenVINO and llama.cpp."""
