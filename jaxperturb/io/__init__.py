"""File formats only: images, labels, boxes, tables, data sets, patches and saved models.

Code that reads, writes or recognises a kind of file belongs here. Running a job over many files is
in `runs`, drawing is in `viz`, and resizing a picture for a model is in `model.fitting`.
"""
