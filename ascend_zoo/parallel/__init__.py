"""The rank mesh and its collectives."""

from ascend_zoo.parallel.mesh import Group, Layout, Mesh

__all__ = ["Group", "Layout", "Mesh"]
