"""The real torch_npu on a stub driver, with values from the CPU. See docs/virtual-npu.md."""
