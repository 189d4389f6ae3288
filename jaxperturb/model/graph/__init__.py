"""A converted model as data: a hashable graph, its operators, and its frozen fast form."""

from jaxperturb.model.graph.structure import INPUT, Graph, Layer, Node, Step

__all__ = ["INPUT", "Graph", "Layer", "Node", "Step"]
