"""`precision=int8`: the frozen image tower in onnxruntime, with 8-bit matrix products."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.helper import make_node
from onnx.numpy_helper import from_array
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.quant_utils import add_pre_process_metadata
from torch import Tensor, nn

from sas.backbones.image_tower import ImageTower
from sas.cache import get_cache_directory
from sas.errors import SasError
from sas.utils.files import hash_json
from sas.utils.progress import logger
from sas.utils.tensors import read_tensors, write_tensors

INPUT_NAME = "pixels"
MIN_TOKEN_SCALE = 1e-12


class QuantizedImageEncoder:
    """Encodes images with a quantized copy of `tower`, which the first call builds or reads from the cache."""

    def __init__(self, tower: ImageTower, image_size: int, fingerprint: str) -> None:
        self.tower = tower
        self.image_size = image_size
        self.fingerprint = fingerprint

    def __call__(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` (images, 3, size, size) to features (images, dimension), one image per thread."""
        session = self._session
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            features = executor.map(lambda image: session.run(None, {INPUT_NAME: image[None]})[0], pixels.numpy())
            return torch.from_numpy(np.concatenate(list(features)))

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        key = hash_json(self.fingerprint, onnxruntime.__version__)
        path = get_cache_directory() / "quantized" / f"{key[:32]}.safetensors"
        if stored := read_tensors(path):
            with suppress(OSError):  # the cache may be read-only
                path.touch()  # eviction is by modification time
            model_bytes = stored[0]["model"]["onnx"].numpy().tobytes()
        else:
            logger.info("Quantizing the image tower. The result is cached.")
            model_bytes = _export_quantized_model(self.tower, self.image_size)
            model_tensor = torch.frombuffer(bytearray(model_bytes), dtype=torch.uint8)
            with suppress(OSError, SasError):
                write_tensors(path, {"model": {"onnx": model_tensor}}, {})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])


class _FeatureAdapter(nn.Module):
    def __init__(self, tower: ImageTower) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, pixels: Tensor) -> Tensor:
        return self.tower(pixels).features


def _export_quantized_model(tower: ImageTower, image_size: int) -> bytes:
    """Return an ONNX model that applies `tower` to one image, with quantized weight matrices."""
    example_inputs = (torch.zeros(1, 3, image_size, image_size),)
    program = torch.onnx.export(_FeatureAdapter(tower).eval(), example_inputs, input_names=[INPUT_NAME], verbose=False)
    assert program is not None
    model = program.model_proto
    del model.graph.value_info[:]  # the quantizer transposes some weights, which would contradict their recorded shapes
    _insert_token_scaling(model.graph)
    add_pre_process_metadata(model)  # the exporter has optimized the graph, so the quantizer need not warn
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        # Without VNNI, x86 adds pairs of products in 16 bits. `reduce_range` leaves 7-bit weights, which fit.
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
        return path.read_bytes()


def _insert_token_scaling(graph: onnx.GraphProto) -> None:
    """Rewrite each product with weights, `x @ w`, as `(x / s) @ w * s`, where `s` is each token's largest magnitude.

    onnxruntime quantizes a whole input with one step size, which a ViT's few very large tokens would otherwise set.
    """
    weight_names = {initializer.name for initializer in graph.initializer}
    graph.initializer.append(from_array(np.array([-1]), "last_axis"))
    graph.initializer.append(from_array(np.array(MIN_TOKEN_SCALE, np.float32), "min_token_scale"))
    nodes = []
    scaled_names = set()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weight_names:
            nodes.append(node)
            continue
        (name, weight_name), (output_name,) = node.input, node.output
        if name not in scaled_names:
            scaled_names.add(name)
            nodes += [
                make_node("ReduceMax", [name, "last_axis"], [f"{name}/max"]),
                make_node("ReduceMin", [name, "last_axis"], [f"{name}/min"]),
                make_node("Neg", [f"{name}/min"], [f"{name}/negated_min"]),
                make_node("Max", [f"{name}/max", f"{name}/negated_min", "min_token_scale"], [f"{name}/scale"]),
                make_node("Div", [name, f"{name}/scale"], [f"{name}/scaled"]),
            ]
        nodes += [
            make_node("MatMul", [f"{name}/scaled", weight_name], [f"{output_name}/scaled_product"], node.name),
            make_node("Mul", [f"{output_name}/scaled_product", f"{name}/scale"], [output_name]),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
