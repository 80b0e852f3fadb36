"""The KV cache, recurrent states, and their copies in host memory."""
