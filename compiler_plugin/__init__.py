"""The compiler behind `fp8_iree`. Internal: any of it may change between releases.

`spec`, `options`, `errors`, `targets` and `planning` are plain data and arithmetic, and import
without the IREE compiler, which serving machines do not have.
"""
