"""The KV cache as the scheduler sees it: page numbers, recurrent states and the prefix cache. No tensors."""
