from ckpt.testing import FormatConformance


class TestTensorFlowJs(FormatConformance):
    format = "tfjs"
    file_name = "model.json"
    dtypes = ("float32", "int32", "bool", "complex64")
