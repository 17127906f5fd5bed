"""Small random graphs over `x` [n, length, 4] and its mask, from every operator that has a rule."""

import re

import numpy as np
from onnx import numpy_helper

from support import zoo

_RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{f"a{n}".replace("-", "m"): np.array([n]) for n in range(-2, 6)},
    **{f"i{n}".replace("-", "m"): np.array(n) for n in range(-1, 6)},
    **{
        name: np.float32(value)
        for name, value in {
            "zero": 0, "half": 0.5, "one": 1, "two": 2, "big": 1000, "low": -1e4,
            "lowest": np.finfo(np.float32).min, "minus_infinity": -np.inf,
        }.items()
    },
    **{
        name: _RANDOM.standard_normal(shape, np.float32)
        for name, shape in {
            "w": (4, 4), "w2": (2, 4), "v": (4,), "table": (6, 4), "k1": (4, 4, 1),
            "k3": (4, 4, 3), "r1": (1, 4, 4), "r3": (1, 12, 4), "r4": (1, 16, 4),
        }.items()
    },
    "end": np.array([2**62]),
    "ones": np.ones(4, np.float32),
    "u0": np.uint8(128),
    "u1": np.uint8(127),
    "q3": _RANDOM.integers(0, 255, (4, 4, 3), np.uint8),
    "off_on": np.float32([0, 1]),
    "qkv": _RANDOM.standard_normal((4, 12), np.float32),
    "qkv_bias": _RANDOM.standard_normal(12, np.float32),
    "positions": _RANDOM.standard_normal((19, 4), np.float32),
    "nibbles": _RANDOM.integers(0, 255, (4, 1, 8), np.uint8),
    "byte_table": _RANDOM.integers(0, 255, (4, 16), np.uint8),
    "byte_scales": np.full((4, 1), 0.01, np.float32),
}  # fmt: skip

# Each step turns the floats A, and perhaps B, into the floats Y. T, U and V are its own, N is an
# axis, S a shape, M a mask, and F a number to mask with. `choice|choice` is one of them.
_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Dropout com.microsoft.Gelu
    com.microsoft.QuickGelu com.microsoft.FastGelu ai.onnx.ml.Binarizer"""
_REDUCE = "|".join(
    f"Reduce{how}" for how in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)
_TREE = (
    "nodes_treeids=[0,0,0],nodes_nodeids=[0,1,2],nodes_featureids=[1,0,0],nodes_values=[0.,0.,0.],"
    'nodes_modes=["BRANCH_LEQ","LEAF","LEAF"],nodes_truenodeids=[1,0,0],nodes_falsenodeids=[2,0,0],'
    "nodes_missing_value_tracks_true=[1,0,0],"
)
_ROW = "T = Gather<axis=1>(A, i0) "
_CHANNELS = "T = Transpose<perm=[0,2,1]>(A) "
# H is A, changed. It fails if A has no tokens, on which some kernels would end the process.
_NOT_EMPTY = "G = Gather<axis=1>(A, a0) H = Add(A, G) "
_BACK = " Y = Transpose<perm=[0,2,1]>(U)"
_IMAGE = "T = Unsqueeze(A, a1|a3) "
_TEXT = "T = Gather<axis=1>(A, i0) U = Cast<to=7>(T) V = Cast<to=8>(U) "
_INTEGER_MASK = "T = Cast<to=6>(flat|flat|flat|square|causal|down|along) "
# What onnxruntime's attention is told to hide, from T: as it is, by count, or by ends and starts.
_KEYS = (
    "U = Identity(T) ",
    "U = ReduceSum<keepdims=0>(T, a1) ",
    "V = ReduceSum|ReduceMax <keepdims=0>(T, a1) W = Sub(V, V) U = Concat<axis=0>(V, W) ",
    "V = ReduceSum<keepdims=0>(T, a1) U = Add|Sub|Mul (V, V) ",
)
_HEADS = "num_heads= 1|2 ,unidirectional= 0|0|1 ,mask_filter_value= -1e4|-1e4|-3e38|-1.0 "
_FLOAT_MASK = (
    "U = Expand(along|along|square|causal|down, S|square_sizes|square_sizes|square_sizes) "
    "V = Unsqueeze(U, a1|a1|a1|a0) W = Sub(one, V) Z = Mul(W, F) "
)
_ATTENTION_STEPS = [
    *(
        f"{_INTEGER_MASK}{keys}P = Tanh(A) Y = com.microsoft.{call}"
        for keys in _KEYS
        for call in (
            f"Attention<{_HEADS}>(P|P|A, qkv, qkv_bias, U)",
            f"MultiHeadAttention<{_HEADS}>(P, P|P|B, A|B, qkv_bias, U)",
        )
    ),
    _FLOAT_MASK + "P = Tanh(A) Y = com.microsoft.Attention<num_heads=2>(P, qkv, qkv_bias, , , Z)",
    _FLOAT_MASK + "P = Tanh(A) Y = com.microsoft.MultiHeadAttention<num_heads=2>(P, P|B, B, , , Z)",
    _FLOAT_MASK + "P = Tanh(A) Q = Cast<to=9>(V) "
    "Y = Attention<q_num_heads=2,kv_num_heads=2,is_causal= 0|0|1 ,softcap= 0.0|0.0|5.0 >(P, P|P|B, B, Z|Q)",
    _FLOAT_MASK + "T = Tanh(A) P = Unsqueeze(T, a1|a1|a0|a2) Q = Cast<to=9>(V) "
    "C = Attention<is_causal= 0|1 >(P, P, P, Z|Q) Y = Squeeze(C, a1)",
    "C = ArgMax<axis= 2|2|N ,keepdims=0>(A) D = Cast<to=6>(C) " + _INTEGER_MASK + "P, U = "
    "com.microsoft.EmbedLayerNormalization<epsilon=1e-5>(D, , w, positions|table, , v, v, T|T|D) "
    f"Y = com.microsoft.Attention<{_HEADS}>(P, qkv, qkv_bias, U)",
]
# As PyTorch's default exporter writes `A[arange(rows), arange(length)]`.
_COORDINATES = (
    "C = Gather(sizes, i0) D = Range(i0, C|C|C|count, i1) I = Unsqueeze(D, a1|a1|a1|a0) "
    "P = Range(i0, count|count|count|i1|C, i1) Q = Unsqueeze(P, a0|a0|a0|a1) T = Max(I, Q) U = Shape(T) "
    "V = Expand(I, U) W = Expand(Q, U) Z = Unsqueeze(V|V|V|T, am1) G = Unsqueeze(W|W|W|V|T, am1) "
    "H = Concat<axis=-1>(Z|Z|Z|G, G|G|G|Z) "
)
_SCAN = (
    "Y, T = Scan<num_scan_inputs=1,scan_input_axes=[ N ],scan_output_axes=[ N ],scan_input_directions= [0]|[1] ,"
    "body= b (float[] P, float[] I) => (float[] Q, float[] D) "
)
ANY_STEPS = [
    *_ATTENTION_STEPS,
    *[_COORDINATES + "Y = GatherND(A, H)"] * 2,
    "T = ArgMax<axis= N >(B) Y = GatherND<batch_dims= 0|1|2 >(A|A|w, T)",
    "T = Range(i0, count, i1) U = Unsqueeze(T, a0|a1) V = Expand(U, S|square_sizes) Y = Gather<axis= N >(A, V)",
    _SCAN + "{ Q = Add|Mul (P, I|half|A) D = Identity(P) }>(A|B, B|w|table)",
    _SCAN.replace("Y, T", "T, Y") + "{ Q = Identity|Neg|Softmax<axis=1> (P) D = Sub(P|B, I) }>(A, w|w|B)",
    "T = ReduceMax<keepdims=0>(A, a N) " + _SCAN.replace("Y, T", "U, Y") + "{ Q = Add(P, I) D = Neg(Q) }>(T, A)",
    "Y = com.microsoft.SkipLayerNormalization|com.microsoft.SkipSimplifiedLayerNormalization (A|A|A|w, B|B|w|table|M, v)",
    "T = Range(i0, count, i1) U = Gather(positions, T) V = ReduceMax<keepdims= 0|1 >(B, a N) "
    "W, , , Y = com.microsoft.SkipLayerNormalization(A, U|V, v, v, v)",
    "Y = com.microsoft.MatMulNBits<K=4,N=4,bits=4,block_size=16,accuracy_level= 0|1 >(A, nibbles, byte_scales)",
    "T = ArgMax<axis= N ,keepdims=0>(A) "
    "U = com.microsoft.GatherBlockQuantized<bits=8,block_size=16>(byte_table, T, byte_scales) Y = Slice(U, a0, a4, am1)",
    "Y = com.microsoft.FusedMatMul<transA= 0|1 ,transB= 0|1 ,alpha= 0.5|1e3 >(A|A|w, B|w)",
    _ROW + 'Y = com.microsoft.FusedGemm<transA= 0|0|1 ,activation="Relu">(T, w, v)',
    _CHANNELS + 'U = com.microsoft.FusedConv<pads= [1,1]|[2,0] ,activation= "Relu"|"Sigmoid" >(T, k3)' + _BACK,
    *["Y = " + "|".join(_UNARY.split()) + " (A)"] * 4,
    *["Y = Add|Sub|Mul|Div|Max|Min|Mean|Sum|Pow|PRelu (A, B|B|v|w|half|two|zero|M)"] * 3,
    "Y = Mod<fmod=1>(A, B|half)",
    "Y = Clip(A, zero|low, one|big)",
    "Y = com.microsoft.BiasGelu(A, v)",
    "T = Less|LessOrEqual|Greater|GreaterOrEqual|Equal (A, B|zero|big|M) Y = Where(T, A|F, B|F)",
    "T = IsNaN|IsInf (A) U = Less(B, zero) V = And|Or|Xor (T, U) W = Not(V) Y = CastLike(W, A)",
    "T = Cast<to= 2|3|6|7|9|10|11|12|13 >(A) Y = Cast<to=1>(T)",
    "T = Cast<to=6>(A) U = BitwiseNot(T) V = BitwiseAnd|BitwiseOr|BitwiseXor (T, U) Y = Cast<to=1>(V)",
    'T = Cast<to=2>(M) U = BitShift<direction="LEFT">(T, T) Y = Cast<to=1>(U)',
    "T = QuantizeLinear(A, half, u0) Y = DequantizeLinear(T, half, u0)",
    "Y = Transpose|Transpose<perm=[1,0,2]>|Transpose<perm=[0,2,1]>|Transpose<perm=[0,2,1]> (A)",
    "Y = Flatten<axis= N >(A)",
    "Y = Squeeze|Unsqueeze (A, a N)",
    *["Y = Reshape|Reshape|Expand|Tile (A, S)"] * 3,
    "T = Concat<axis=0>(a1|a1|a2, a1|a2|length, a1|a2) Y = Tile(A, T)",
    "T = Concat<axis=0>(am1, a4) U = Reshape(A, T) V = Gemm(U, w, v) Y = Reshape(V, S|sizes)",
    "T = ConstantOfShape<value=float[1] {2}>(S) Y = Add|Mul (A, T)",
    "T = Shape(A) U = Gather(T, i N) V = Cast<to=1>(U) Y = Div(A, V)",
    "T = Size(A|w) U = Cast<to=1>(T) Y = Mul(A, U)",
    "T = Range(i0|i1, count, i1) U = Cast<to=1>(T) V = Unsqueeze(U, a0|a1) Y = Add(A, V)",
    "T = Slice(table, a0|a0|a1, length|a1, a0) Y = Add(A, T)",
    "T = Range(i0, count, i1) U = Gather(table, T) Y = Add(A, U)",
    "T = Range(i0, count, i1) Y = Gather<axis= N >(A, T)",
    "Y = MatMul(A|A|w, B|w|w)",
    "Y = Gemm<transA=1>|Gemm<transB=1> (A, B|w)",
    'Y = Einsum<equation= "blf,bmf->blm"|"blf,blg->bfg"|"blf,bmf->bl"|"blf,blf->bf"|"bll,blf->bf" >(A, B)',
    "Y = Softmax|LogSoftmax|Hardmax|LpNormalization|LayerNormalization <axis= N >(A)",
    "Y = LayerNormalization|SimplifiedLayerNormalization <axis= N >(A, half|v)",
    *[f"Y = {_REDUCE} <keepdims= 0|1 >(A, a N)"] * 2,
    "T = ArgMax|ArgMin <axis= N ,select_last_index= 0|1 >(A) Y = Cast<to=1>(T)",
    "Y = CumSum<reverse= 0|1 ,exclusive= 0|1 >(A, i N)",
    "Y, T = TopK<axis= N >(A, a1|a2)",
    "Y = Trilu<upper= 0|1 >(A)",
    "Y = Concat<axis= N >(A, B)",
    "T, Y = Split<axis= N ,num_outputs=2>(A)",
    "Y = Gather<axis= N >(A, i0|i1|im1|a0|am1)",
    "T = ArgMax<axis= N >(B) Y = GatherElements<axis= N >(A, T)",
    "T = ArgMax<axis= N ,keepdims=0>(A) Y = OneHot<axis= N >(T, i4, off_on)",
    "Y = Slice(A, a0|a0|a1|am1, a1|a2|a5|am1|end|length, a N)",
    "Y = Slice(A, am1, am2, a N, am1)",
    "T = Concat<axis=0>(a0|a1, a0|a1) U = Concat<axis=0>(a N) Y = Pad(A, T, F, U)",
    _CHANNELS + "U = Conv<pads= [1,1]|[2,0]|[0,0]|[0,2] ,strides= [1]|[1]|[2] >(T, k1|k3)" + _BACK,
    _CHANNELS + "U = ConvTranspose(T, k1|k3)" + _BACK,
    _CHANNELS + "U = AveragePool|MaxPool|LpPool <kernel_shape=[2],strides= [1]|[2] >(T)" + _BACK,
    _CHANNELS + "U = GlobalAveragePool|GlobalMaxPool|GlobalLpPool (T)" + _BACK,
    _CHANNELS + "U = BatchNormalization(T, v, v, v, ones)" + _BACK,
    _NOT_EMPTY + "T = Transpose<perm=[0,2,1]>(H) U = InstanceNormalization|GroupNormalization<num_groups=2> (T, v, v)" + _BACK,
    _CHANNELS + "V = QuantizeLinear(T, half, u0) W = ConvInteger(V, q3) U = Cast<to=1>(W)" + _BACK,
    _CHANNELS + "V = QuantizeLinear(T, half, u0) W = QLinearConv(V, half, u0, q3, half, u0, big, u0)"
    " U = Cast<to=1>(W)" + _BACK,
    _IMAGE + "Y = LRN<size=3>|SpaceToDepth<blocksize=1>|DepthToSpace<blocksize=1> (T)",
    _IMAGE + 'U = Constant<value_floats= [1.,1.,2.,2.]|[2.,1.,1.,1.] >() Y = Resize<mode= "linear"|"nearest" >(T, , U)',
    *(
        f"{_NOT_EMPTY}T = Transpose<perm=[1,0,2]>(H) U, V = {cell}<hidden_size=4>(T, {weights}, {weights}) "
        "W = Squeeze(V, a0) Y = Unsqueeze(W, a1)"
        for cell, weights in (("RNN", "r1"), ("GRU", "r3"), ("LSTM", "r4"))
    ),
    "T = Shape(A) U = Gather(T, i N) V = Equal(U, i4) "
    "Y = If<then_branch= t () => (float[] P) { P = Neg(A) },else_branch= e () => (float[] Q) { Q = Abs(B) }>(V)",
    "T = Constant<value= bool {1} >() Y = Loop<body= b (int64 I, bool C, float[] P) => (bool D, float[] Q) "
    "{ D = Identity(C) Q = Softmax|Hardmax <axis= N >(P) }>(i2|count, T, A)",
    _ROW + "Y = ai.onnx.ml.Scaler<scale=[2.],offset=[1.]>|ai.onnx.ml.Normalizer|ai.onnx.ml.FeatureVectorizer<inputdimensions=[4]> (T)",
    _ROW + "Y = ai.onnx.ml.Imputer<imputed_value_floats=[1.],replaced_value_float=0.>(T)",
    _ROW + "Y = ai.onnx.ml.LinearRegressor<coefficients=[1.,2.,3.,4.]>|ai.onnx.ml.SVMRegressor<rho=[0.],kernel_params=[1.,0.,1.],coefficients=[1.,2.,3.,4.]> (T)",
    _ROW + "U, Y = ai.onnx.ml.LinearClassifier<classlabels_ints=[0,1],coefficients=[1.,2.,3.,4.],intercepts=[0.]>(T)",
    _ROW + "U, Y = ai.onnx.ml.SVMClassifier<classlabels_ints=[0,1],kernel_params=[1.,0.,1.],coefficients=[1.,2.,3.,4.,4.,3.,2.,1.],rho=[0.]>(T)",
    _ROW + f"Y = ai.onnx.ml.TreeEnsembleRegressor<{_TREE}n_targets=1,target_treeids=[0,0],"
    "target_nodeids=[1,2],target_ids=[0,0],target_weights=[1.,2.]>(T)",
    _ROW + f"U, Y = ai.onnx.ml.TreeEnsembleClassifier<{_TREE}classlabels_int64s=[0,1],class_treeids=[0,0],"
    "class_nodeids=[1,2],class_ids=[0,1],class_weights=[1.,1.]>(T)",
    "Y = ai.onnx.ml.ArrayFeatureExtractor(A, a0|a1)",
    "T = Cast<to=7>(A) Y = ai.onnx.ml.OneHotEncoder<cats_int64s=[0,1]>|ai.onnx.ml.LabelEncoder<keys_int64s=[0],values_floats=[3.]> (T)",
    _TEXT + 'W = StringConcat(V, V) Z = RegexFullMatch<pattern="00">(W) Y = Cast<to=1>(Z)',
    _TEXT + 'W = ai.onnx.ml.CategoryMapper<cats_strings=["0"],cats_int64s=[5]>(V) Y = Cast<to=1>(W)',
    _TEXT + 'Y = TfIdfVectorizer<mode="TF",min_gram_length=1,max_gram_length=1,max_skip_count=0,'
    'ngram_counts=[0],ngram_indexes=[0,1],pool_strings=["0","1"]>(V)',
]  # fmt: skip
# Masking as models do it, and with the mistakes that they might make.
_HIDE = "V = Cast<to=9>(M) W = Where(V, A, F) "
MASKING_STEPS = [
    "Y = Mul(A, M)",
    "T = Sub(one, M) U = Mul(T, F) Y = Add(A, U)",
    "T = Cast<to=9>(M) Y = Where(T, A, F)",
    f"T = Mul(A, M) Y = {_REDUCE}|ReduceSum|ReduceSum (T, a1)",
    f"{_HIDE} Y = {_REDUCE}|ReduceMax|ReduceMax (W, a1|a2)",
    _HIDE + "Y = Softmax|Softmax|LogSoftmax <axis= 1|2 >(W)",
    _HIDE + "T = ArgMax|ArgMin <axis=1,select_last_index= 0|1 >(W) Y = Cast<to=1>(T)",
    "T = Mul(A, down) U = ReduceSum(T, a1) V = ReduceSum(down, a1) Y = Div(U, V)",
    "T = Transpose<perm=[0,2,1]>(B) Y = MatMul(A, T)",
    "T = Transpose<perm=[0,2,1]>(B) U = MatMul(A, T) V = Cast<to=9>(along|along|square|down|causal) "
    "W = Where(V, U, F) Z = Softmax(W) Y = MatMul(Z, B)",
    "T = Tanh(A) U = Transpose<perm=[0,2,1]>(T) V = MatMul(T, U) W = Sub(one, along|square|causal) "
    "Z = Mul(W, F) P = Add(V, Z) Q = Softmax(P) Y = MatMul(Q, B)",
    "T = Transpose<perm=[0,2,1]>(B) U = MatMul(A, T) V = Cast<to=9>(along) W = Where(V, U, F) Z = Softmax(W) "
    "P = QuantizeLinear(Z, half, u0) Q = DequantizeLinear(P, half, u0|u0|u1) Y = MatMul(Q, B)",
    _COORDINATES + "J = GatherND(down, H) Y = Mul(A, J)",
    *_ATTENTION_STEPS[:4],
    "V = Mul(A, M) T = Transpose<perm=[0,2,1]>(V) U = Conv<pads= [1,1]|[2,0]|[0,2] >(T, k3)" + _BACK,
]  # fmt: skip
_PRELUDE = """
    sizes = Shape(x) rows = Gather(sizes, a0) length = Gather(sizes, a1) count = Gather(sizes, i1)
    folded = Mul(rows, length) flat = Cast<to=1>(attention_mask) down = Unsqueeze(flat, a2)
    along = Unsqueeze(flat, a1) square = Mul(down, along) causal = Trilu<upper=0>(square)
    square_sizes = Shape(square)
"""
_CHOICES = {
    "N": "0|1|1|2|2",
    "M": "down|down|down|along|flat",
    "F": "zero|one|low|low|lowest|lowest|minus_infinity|big",
}
_CHOICE = r"""(?:"[^"]*"|\[[^]]*\]|[\w.-]+(?:<[^> ]*>)?)"""
_ALTERNATIVES = re.compile(rf"{_CHOICE}(?:\|{_CHOICE})+")
_SIZES = ["rows", "rows", "length", "length", "folded", "am1", "a0", "a1", "a2", "a4"]


def random_graph(random):
    """Its text, and the model. It need not be valid."""
    lines, values = [], ["x"]
    for index in range(random.randint(1, 4)):
        names = {letter: f"{letter.lower()}_{index}" for letter in "CDGHIJPQSTUVWYZ"}
        names |= {"A": values[-1], "B": random.choice(values)}
        sizes = ", ".join(random.choices(_SIZES, k=random.randint(1, 4)))
        step = random.choice(MASKING_STEPS if random.random() < 0.3 else ANY_STEPS)
        lines.append(f"s_{index} = Concat<axis=0>({sizes})")
        lines.append(_written_out(step, names, random))
        values.append(names["Y"])
    body = "\n".join([*lines, f"y = Identity({values[-1]})"])
    return body, masked_model(body)


def masked_model(body):
    """The body may use the prelude's values."""
    return model_of(_PRELUDE + body, "float[n, length, 4] x, int64[n, length] attention_mask")


def model_of(body, inputs="float[n, 4] x", functions=""):
    """With `y` as its output, and those of the constants that it names."""
    opset = 23 if "= Attention" in body else 21
    model = zoo.from_text(f"g ({inputs}) => (float[] y) {{ {body} }} {functions}", opset)
    model.graph.output[0].ClearField("type")
    named = set(re.findall(r"\w+", body))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(each), name)
        for name, each in CONSTANTS.items()
        if name in named
    )
    imported = {each.domain for each in model.opset_import}
    for domain in {"local", "com.microsoft"} - imported:
        model.opset_import.add(domain=domain, version=1)
    return model


def _written_out(step, names, random):
    def chosen(text):
        return re.sub(_ALTERNATIVES, lambda match: random.choice(match[0].split("|")), text)

    step = re.sub(r"\b[NMF]\b(?!=)", lambda match: chosen(_CHOICES[match[0]]), chosen(step))
    step = re.sub(r"\b([ai]) (\d)", r"\1\2", step)
    return re.sub(r"\b[A-Z]\b(?!=)", lambda match: names[match[0]], step)
