"""Writes small models as test folders, each with data of many sizes and ONNX Runtime's results: write_models.py FOLDER.

`uopc check` runs a folder's sets in one session: the first is compiled for constants, and later ones for variables.
"""

import json
import sys
from pathlib import Path

import numpy
import onnx
import onnxruntime
from onnx import numpy_helper, parser

RANDOM = numpy.random.default_rng(7)
# Sizes that coincide, that broadcast, and that pass the end of a range. `t` is `m + n`.
SIZES = [(3, 5), (6, 6), (7, 4), (1, 9), (9, 1), (12, 13), (18, 5), (16, 33), (3, 5), (2, 2), (40, 17)]


def weights(**shapes):
    return {name: RANDOM.standard_normal(shape).astype(numpy.float32) for name, shape in shapes.items()}


def integers(dtype, low, high, *shape):
    return RANDOM.integers(low, high, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.05, shape).astype(numpy.float32)


def ints(**lists):
    return {name: numpy.array(numbers, numpy.int64) for name, numbers in lists.items()}


def model(inputs, body, constants=None, outputs="y", opset=21, given=None, atol=2e-5, least=1):
    """`given` makes some inputs from the sizes. Sets with a size under `least` are left out."""
    return locals()


IMAGE, ROWS = "float[2, 4, m, n] x", "float[m, n] x"
SMALL = ints(zero=0, one=1, two=2, first=[0], second=[1], open=[-1], far=[2**63 - 1], near=[-(2**63)])
ROTARY = weights(cos=(128, 8), sin=(128, 8))


def recurrent(name, gates, settings, extra="", outputs="y, h"):
    count = 2 if "bidirectional" in settings else 1
    constants = weights(w=(count, gates * 5, 3), r=(count, gates * 5, 5), b=(count, gates * 10), p=(count, 15))
    constants = {key: value / 2 for key, value in constants.items()}
    body = f"{outputs} = {name}<hidden_size = 5, {settings}>(x, w, r, b, lengths{extra})"
    lengths = {"lengths": lambda m, n: integers(numpy.int32, 1, m + 1, n)}
    return model("float[m, n, 3] x, int32[n] lengths", body, constants, outputs, given=lengths)


def grouped_query(batch, settings, rotary=""):
    inputs = f"float[{batch}, n, 64] q, float[{batch}, n, 32] k, float[{batch}, n, 32] v, int32[{batch}] last, "
    inputs += f"float[{batch}, 2, m, 16] keys, float[{batch}, 2, m, 16] values, int32 total"
    body = f"y, a, b = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{settings}>"
    body += f"(q, k, v, keys, values, last, total{rotary})"
    given = {
        "last": lambda m, n: numpy.full(batch, m + n - 1, numpy.int32),
        "total": lambda m, n: numpy.array(m + n, numpy.int32),
    }
    if batch > 1:
        inputs = inputs.replace(", n,", ", 1,")
        given = {name: lambda m, n, make=make: make(m, 1) for name, make in given.items()}
    return model(inputs, body, ROTARY, "y, a, b", given=given)


def n_bits(bits, zeros, level=0):
    constants = {"b": integers(numpy.uint8, 0, 256, 24, 3, 4 * bits), "s": scales(24, 3)}
    constants |= {"z": integers(numpy.uint8, 0, 256, 24, -(-3 * bits // 8))} | weights(c=(24,))
    body = f"y = com.microsoft.MatMulNBits<K = 80, N = 24, bits = {bits}, block_size = 32, accuracy_level = {level}>"
    body += f"(x, b, s{zeros})"
    return model("float[m, n, 80] x", body, constants, atol=1e-4, given={"x": clear_of_ties})


def clear_of_ties(m, n):
    """Blocks whose rounding to bytes does not hang on the last bit of a division."""
    steps = integers(int, -126, 127, m, n, 80) + RANDOM.uniform(-0.4, 0.4, (m, n, 80))
    steps[..., ::32] = 127
    return (steps / 64).astype(numpy.float32)


def resize(settings, by, least=1):
    constants = {"scales": numpy.array([1, 1, *by], numpy.float32)}
    return model(IMAGE, f'y = Resize<{settings}>(x, "", scales)', constants, least=least)


# ONNX Runtime saturates products of larger weights on some processors.
BYTES = {"b": integers(numpy.int8, -64, 64, 40, 24), "s": scales(24), "z": numpy.zeros(24, numpy.int8)}
BYTES |= {"f": integers(numpy.int8, -64, 64, 24, 4, 3, 3), "step": numpy.float32(1 / 32), "middle": numpy.uint8(120)}

MODELS = {
    "broadcast": model(f"{ROWS}, float[n] v, float[m, 1] c", "a = Add(x, v) y = Mul(a, c)"),
    "heads": model(
        "float[m, n, 12] x",
        """s = Shape<end = 2>(x) h = Constant<value_ints = [3, -1]>() t = Concat<axis = 0>(s, h) a = Reshape(x, t)
        q = Transpose<perm = [0, 2, 1, 3]>(a) k = Transpose<perm = [0, 2, 3, 1]>(a) p = MatMul(q, k) w = Softmax(p)
        y = MatMul(w, q)""",
    ),
    "merged_axes": model(
        "float[m, n, 4] x",
        "a = Flatten<axis = 2>(x) b = MatMul(a, w) s = Shape(x) y = Reshape(b, s)",
        weights(w=(4, 4)),
    ),
    "swapped_sizes": model(ROWS, "t = Transpose(x) s = Shape(x) y = Reshape(t, s)"),
    "skewed": model(
        "float[m, m] x",
        """p = Constant<value_ints = [0, 0, 0, 1]>() a = Pad(x, p) s = Shape(a) r = Slice(s, open, near, first, open)
        b = Reshape(a, r) y = Slice(b, second, far)""",
        SMALL,
    ),
    "slices": model(
        ROWS,
        """s = Constant<value_ints = [-4, 1]>() e = Constant<value_ints = [100, 7]>() y = Slice(x, s, e)
        back = Constant<value_ints = [-2]>() z = Slice(x, open, near, second, back)""",
        SMALL,
        "y, z",
    ),
    "halves": model(ROWS, "y, z = Split<axis = 1, num_outputs = 2>(x)", outputs="y, z", least=2),
    "causal_mask": model(
        ROWS,
        """s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) c = Unsqueeze(r, second) k = LessOrEqual(r, c)
        f = Cast<to = 1>(k) y = MatMul(x, f)""",
        SMALL,
    ),
    "float_sizes": model(
        ROWS,
        """s = Shape(x) f = Cast<to = 1>(s) h = Constant<value_float = 0.6>() p = Mul(f, h) c = Ceil(p)
        t = Cast<to = 7>(c) a = ConstantOfShape(t) r = Sqrt(f) b = ReduceSum<keepdims = 0>(r) y = Add(a, b)""",
    ),
    "squeezed": model("float[m, n, 1] x", "y = Squeeze(x)"),
    "tiled": model(ROWS, "r = Constant<value_ints = [2, 3]>() y = Tile(x, r)"),
    "joined": model(
        f"{ROWS}, float[n, n] a, float[t, n] b",
        "c = Concat<axis = 0>(x, a) d = Add(c, b) y = Concat<axis = 0>(d, x, a)",
    ),
    "reflected": model(
        IMAGE, 'p = Constant<value_ints = [0, 0, 1, 2, 0, 0, 2, 1]>() y = Pad<mode = "reflect">(x, p)', least=3
    ),
    "sums": model(
        ROWS,
        "y = CumSum<reverse = 1, exclusive = 1>(x, one) z = ReduceMean(x, first) i = ArgMin<axis = 1>(x)",
        SMALL,
        "y, z, i",
    ),
    "best": model(ROWS, "k = Constant<value_ints = [2]>() y, z = TopK(x, k)", outputs="y, z", least=2),
    "einsum": model(f"{ROWS}, float[n, n] a", 'y = Einsum<equation = "ij,jj,kj->ki">(x, a, x)'),
    "conv": model(
        IMAGE, "y = Conv<strides = [2, 1], pads = [1, 0, 2, 2], group = 2>(x, w, b)", weights(w=(6, 2, 3, 2), b=(6,))
    ),
    "conv_same": model(IMAGE, 'y = Conv<strides = [2, 3], auto_pad = "SAME_UPPER">(x, w)', weights(w=(3, 4, 3, 4))),
    "conv_transposed": model(
        IMAGE,
        "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0], group = 2>(x, w)",
        weights(w=(4, 3, 4, 2)),
    ),
    "conv_transposed_gaps": model(
        IMAGE,
        """y = ConvTranspose<strides = [2, 3], dilations = [2, 1], pads = [0, 1, 2, 0]>(x, w)
        z = ConvTranspose<strides = [2, 2]>(x, w)""",
        weights(w=(4, 3, 3, 2)),
        "y, z",
    ),
    "pools": model(
        IMAGE,
        """y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
        a = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1,
        count_include_pad = 1>(x)
        b = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x) g = GlobalAveragePool(x)""",
        outputs="y, i, a, b, g",
    ),
    "norms": model(
        IMAGE,
        """y = InstanceNormalization(x, g, b) z = GroupNormalization<num_groups = 2>(x, g, b)
        l = LogSoftmax<axis = 2>(x)""",
        weights(g=(4,), b=(4,)),
        "y, z, l",
        atol=1e-4,
    ),
    "resize_nearest": resize('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', (2, 3)),
    "resize_linear": resize('mode = "linear"', (2, 1.5)),
    "resize_cubic": resize('mode = "cubic", coordinate_transformation_mode = "align_corners"', (0.5, 2), least=4),
    "resize_to": model(f"{IMAGE}, float[2, 4, n, t] like", 's = Shape(like) y = Resize<mode = "linear">(x, "", "", s)'),
    "sampled": model(f"{IMAGE}, float[2, n, 3, 2] at", 'y = GridSample<padding_mode = "border">(x, at)'),
    "positives": model(
        ROWS,
        """z = Constant<value_float = 0.0>() p = Greater(x, z) w = NonZero(p) at = Transpose(w) g = GatherND(x, at)
        e = Exp(g) y = ScatterND(x, at, e)""",
        outputs="y, g",
    ),
    "length_from_data": model(
        ROWS,
        """a = Abs(x) s = ReduceSum<keepdims = 0>(a) c = Cast<to = 7>(s) r = Range(zero, c, two) f = Cast<to = 1>(r)
        u = Unsqueeze(f, second) v = ReduceMax(x, first) y = Mul(u, v)""",
        SMALL,
    ),
    "branch_on_data": model(
        ROWS,
        """s = ReduceSum<keepdims = 0>(x) z = Constant<value_float = 0.0>() c = Greater(s, z)
        y = If(c) <then_branch = a() => (u) { u = Transpose(x) }, else_branch = b() => (v) { p = Greater(x, z)
        i = NonZero(p) v = Cast<to = 1>(i) }>""",
    ),
    "while": model(
        "float[m] x",
        """go = Constant<value = bool {1}>() a = Abs(x) y,
        all = Loop("", go, a) <body = b(int64 i, bool c, float[m] v) => (bool d, float[m] w, float s) {
            w = Add(v, v) s = ReduceSum<keepdims = 0>(w) k = Constant<value_float = 1000.0>() d = Less(s, k) }>""",
        outputs="y, all",
    ),
    "growing_loop": model(
        ROWS,
        """s = Shape(x) count = Gather(s, zero) start = Slice(x, first, first) y = Loop(count, "", start)
        <body = b(int64 i, bool c, float[?, ?] v) => (bool d, float[?, ?] w) {
            d = Identity(c) at = Unsqueeze(i, first) end = Add(at, second) r = Slice(x, at, end)
            w = Concat<axis = 0>(r, v) }>""",
        SMALL,
    ),
    "scan": model(
        f"{ROWS}, float[m] s",
        """z, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [1],
        body = b(float[m] v, float[m] r) => (float[m] w, float[m] o) { t = Add(v, r) w = Tanh(t) o = Mul(w, r) }>""",
        outputs="y, z",
    ),
    "sequence": model(
        ROWS,
        """s = SplitToSequence<keepdims = 0>(x) l = SequenceAt(s, zero) t = SequenceInsert(s, l)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(t)""",
        SMALL,
    ),
    "rnn": recurrent(
        "RNN", 1, 'direction = "reverse", activations = ["LeakyRelu"], activation_alpha = [0.2], clip = 1.5'
    ),
    "gru": recurrent("GRU", 3, 'direction = "bidirectional", linear_before_reset = 1'),
    "lstm": recurrent("LSTM", 4, 'direction = "bidirectional"', ', "", "", p', "y, h, c"),
    "attention": model(
        "float[1, n, 32] q, float[1, n, 16] k, float[1, 2, m, 8] past, float[n, t] bias",
        "y, a, b = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, k, bias, past, past)",
        outputs="y, a, b",
        opset=23,
    ),
    "grouped_query": grouped_query(1, ""),
    "grouped_query_rotary": grouped_query(1, ", do_rotary = 1, local_window_size = 4, softcap = 2.0", ", cos, sin"),
    "grouped_query_batch": grouped_query(
        3, ", do_rotary = 1, rotary_interleaved = 1, smooth_softmax = 1", ", cos, sin"
    ),
    "multi_head": model(
        "float[2, n, 16] q, float[2, m, 16] k, int32[2, m] mask",
        "y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k, b, mask)",
        weights(b=(48,)),
        given={"mask": lambda m, n: (numpy.arange(m) <= integers(int, 0, m, 2, 1)).astype(numpy.int32)},
    ),
    "embedded_attention": model(
        "int32[m, n] ids, int32[m, n] mask",
        """e, lengths = com.microsoft.EmbedLayerNormalization(ids, mask, words, places, kinds, g, g, mask)
        y = com.microsoft.Attention<num_heads = 2>(e, w, b, lengths)""",
        weights(words=(50, 8), places=(40, 8), kinds=(2, 8), g=(8,), w=(8, 24), b=(24,)),
        given={
            "ids": lambda m, n: integers(numpy.int32, 0, 50, m, n),
            "mask": lambda m, n: (numpy.arange(n) <= integers(int, 0, n, m, 1)).astype(numpy.int32),
        },
        atol=1e-4,
    ),
    "projected_attention": model(
        "float[2, n, 8] x, float[2, 2, 2, m, 4] past",
        'y, p = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, "", past)',
        weights(w=(8, 24), b=(24,)),
        "y, p",
        atol=1e-4,
    ),
    # ONNX Runtime also rounds the activations to bytes.
    "lstm_of_bytes": model(
        "float[m, n, 3] x",
        'y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 5>(x, w, r, "", "", "", "", "", s, z, s, z)',
        {"w": integers(numpy.int8, -16, 16, 1, 3, 20), "r": integers(numpy.int8, -16, 16, 1, 5, 20), "s": scales(1, 20)}
        | {"z": numpy.zeros((1, 20), numpy.int8)},
        atol=1e-2,
    ),
    "rotary": model(
        "float[m, n, 32] x, int64[m, n] at",
        "y = com.microsoft.RotaryEmbedding(x, at, cos, sin)",
        ROTARY,
        given={"at": lambda m, n: integers(numpy.int64, 0, 128, m, n)},
    ),
    "fused_norms": model(
        "float[m, n, 8] x, float[m, n, 8] k",
        """y, "", "", s = com.microsoft.SkipLayerNormalization(x, k, g, b, b) z = SimplifiedLayerNormalization(x, g)
        r = com.microsoft.SkipSimplifiedLayerNormalization(x, k, g, b)""",
        weights(g=(8,), b=(8,)),
        "y, s, z, r",
    ),
    "fused_gelus": model(
        "float[m, n, 8] x",
        "y = com.microsoft.BiasGelu(x, b) z = com.microsoft.FastGelu(x, b) q = com.microsoft.QuickGelu(x)",
        weights(b=(8,)),
        "y, z, q",
    ),
    "four_bits": n_bits(4, ""),
    "four_bits_shifted": n_bits(4, ', z, "", c'),
    "four_bits_by_bytes": n_bits(4, "", level=4),
    "four_bits_shifted_by_bytes": n_bits(4, ", z", level=4),
    "eight_bits": n_bits(8, ", z"),
    "four_bit_table": model(
        "int64[m, n] at",
        "y = com.microsoft.GatherBlockQuantized<block_size = 16>(table, at, s)",
        {"table": integers(numpy.uint8, 0, 256, 50, 16), "s": scales(50, 2)},
        given={"at": lambda m, n: integers(numpy.int64, -50, 50, m, n)},
    ),
    "dynamic_bytes": model(
        "float[m, n, 40] x",
        """q, k, p = DynamicQuantizeLinear(x) y = MatMulInteger(q, b, p, z)
        d = com.microsoft.DynamicQuantizeMatMul(x, b, s, z)""",
        BYTES,
        "y, d",
    ),
    "dequantised_product": model(
        "float[m, n, 40] x",
        """q = QuantizeLinear(x, step, middle) a = DequantizeLinear(q, step, middle) w = DequantizeLinear(b, s, z)
        y = MatMul(a, w)""",
        BYTES,
        atol=1e-4,
    ),
    "dequantised_conv": model(
        IMAGE,
        """q = QuantizeLinear(x, step, middle) a = DequantizeLinear(q, step, middle)
        w = DequantizeLinear<axis = 0>(f, s, z)
        y = Conv<pads = [1, 1, 1, 1]>(a, w)""",
        BYTES,
        atol=1e-4,
    ),
    "linear_bytes": model(
        f"{IMAGE}, float[2, 4, m, n] k",
        """q = QuantizeLinear(x, step, middle) r = QuantizeLinear(k, step, middle)
        y = com.microsoft.QLinearAdd(q, step, middle, r, step, middle, step, middle)
        z = com.microsoft.QLinearSigmoid(q, step, middle, step, middle)
        j = com.microsoft.QLinearConcat<axis = 1>(step, middle, q, step, middle, r, step, middle)""",
        {name: BYTES[name] for name in ("step", "middle")},
        "y, z, j",
    ),
}


def write(folder, inputs, body, constants, outputs, opset, given, atol, least):
    head = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    made = parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {{ {body} }}")
    made.graph.initializer.extend(numpy_helper.from_array(numpy.asarray(v), k) for k, v in (constants or {}).items())
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(made, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": 1e-4, "atol": atol}))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(made.SerializeToString(), options)
    for number, (m, n) in enumerate(sizes for sizes in SIZES if min(sizes) >= least):
        values, named = {}, {"m": m, "n": n, "t": m + n}
        for port in made.graph.input:
            shape = [named.get(axis.dim_param, axis.dim_value) for axis in port.type.tensor_type.shape.dim]
            values[port.name] = given[port.name](m, n) if port.name in (given or {}) else weights(x=shape)["x"]
        data = folder / f"test_data_set_{number}"
        data.mkdir(exist_ok=True)
        for side, arrays in (("input", values.values()), ("output", session.run(None, values))):
            for position, array in enumerate(arrays):
                onnx.save_tensor(numpy_helper.from_array(array), data / f"{side}_{position}.pb")


if __name__ == "__main__":
    for name, parts in MODELS.items():
        write(Path(sys.argv[1]) / name, **parts)
