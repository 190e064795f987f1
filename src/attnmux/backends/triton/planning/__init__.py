"""Planning a `Batch.on_device` with kernels, which give exactly what plan/device.py gives."""
