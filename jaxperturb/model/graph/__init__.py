"""A converted model as data: a hashable graph, its operators, and its frozen form."""

from jaxperturb.model.graph.node import INPUT, Node
from jaxperturb.model.graph.structure import Graph, Layer, Operation

__all__ = ["INPUT", "Graph", "Layer", "Node", "Operation"]
