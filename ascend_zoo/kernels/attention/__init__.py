"""Attention, its rotary embedding and its cache writes."""
