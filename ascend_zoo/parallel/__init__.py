"""The rank mesh and its collectives."""

from ascend_zoo.parallel.group import ALONE, Group, Heads, pad
from ascend_zoo.parallel.mesh import Hardware, Layout, Mesh

__all__ = ["ALONE", "Group", "Hardware", "Heads", "Layout", "Mesh", "pad"]
