"""The rank mesh and its collectives."""

from ascend_zoo.parallel.group import Group, Heads, pad
from ascend_zoo.parallel.mesh import Layout, Mesh

__all__ = ["Group", "Heads", "Layout", "Mesh", "pad"]
