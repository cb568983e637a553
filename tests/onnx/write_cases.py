"""Writes the node cases of the `onnx` package as test folders, for `uopc check`: write_cases.py FOLDER.

Every axis of an input gets a name, so that `--vary` makes its size a variable.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node


def encoded(value, declared):
    if isinstance(value, onnx.TensorProto):
        return value
    kind = declared.type.WhichOneof("value")
    if kind == "tensor_type":
        return numpy_helper.from_array(numpy.asarray(value), declared.name)
    encode = {
        "sequence_type": numpy_helper.from_list,
        "optional_type": numpy_helper.from_optional,
        "map_type": numpy_helper.from_dict,
    }
    return encode[kind](value, declared.name)


def main(root):
    warnings.simplefilter("ignore")
    for case in node.collect_testcases():
        folder = root / case.name
        folder.mkdir(parents=True, exist_ok=True)
        for port in case.model.graph.input:
            for axis in port.type.tensor_type.shape.dim:
                axis.dim_param = "size"
        (folder / "model.onnx").write_bytes(case.model.SerializeToString())
        (folder / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))
        for number, sides in enumerate(case.data_sets):
            data = folder / f"test_data_set_{number}"
            data.mkdir(exist_ok=True)
            for side, values in zip(("input", "output"), sides, strict=True):
                for position, (value, declared) in enumerate(
                    zip(values, getattr(case.model.graph, side), strict=False)
                ):
                    (data / f"{side}_{position}.pb").write_bytes(encoded(value, declared).SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
