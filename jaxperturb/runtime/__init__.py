"""Devices, compilation, and cutting a batch into chunks that fill the devices."""
