"""The operators of scikit-learn, LightGBM and XGBoost exports, with those of TF-IDF."""

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.facts import Fact, Node, Shape, across, rule
from onnxserve.analysis.rows.layer_rules import examples_first
from onnxserve.analysis.rows.sizes import ONE, RowsMayMix, Size

_ML = "ai.onnx.ml"
_LABEL_KINDS = ("ints", "int64s", "strings")


def _table(node: Node) -> Shape:
    """These operators read a vector as the features of one row."""
    shape = examples_first(node)
    if len(shape) != 2:
        raise RowsMayMix("takes the rows for the features of one")
    return shape


@rule("Scaler", "Imputer", "Normalizer", "ZipMap", domain=_ML)
def _per_feature(node: Node) -> list[Fact]:
    return [Fact(_table(node))]


@rule("LinearClassifier", "TreeEnsembleClassifier", "SVMClassifier", domain=_ML)
def _classifier(node: Node) -> list[Fact]:
    rows, _ = _table(node)
    return [Fact((rows,)), Fact((rows, _score_count(node) or node.unknown()))]


def _score_count(node: Node) -> Size | None:
    """One for each label, in the forms where the kernels agree on that."""
    count = sum(len(node.attribute(f"classlabels_{kind}", ())) for kind in _LABEL_KINDS)
    if node.operator == "LinearClassifier":
        scored = len(node.attribute("intercepts", ()))
        return Size(count) if scored == count or (scored, count) == (1, 2) else None
    if node.operator == "SVMClassifier":
        has_probabilities = node.attribute("prob_a") and any(
            node.attribute("vectors_per_class", ())
        )
        return Size(count) if has_probabilities else None
    return Size(count)


@rule("LinearRegressor", "TreeEnsembleRegressor", "TreeEnsemble", "SVMRegressor", domain=_ML)
def _regressor(node: Node) -> list[Fact]:
    return [
        Fact((_table(node)[0], Size(node.attribute("targets", node.attribute("n_targets", 1)))))
    ]


@rule("OneHotEncoder", domain=_ML)
def _one_hot_encoder(node: Node) -> list[Fact]:
    categories = node.attribute("cats_int64s") or node.attribute("cats_strings")
    return [Fact((*node.data().known_shape, Size(len(categories))))]


@rule("ArrayFeatureExtractor", domain=_ML)
def _feature_extractor(node: Node) -> list[Fact]:
    source, indices = node.all_data()
    across(source, [-1], "gathers")
    across(indices, range(1, len(indices.known_shape)), "flattens")
    return [Fact((*(source.known_shape[:-1] or [ONE]), sizes.product(indices.known_shape)))]


@rule("FeatureVectorizer", domain=_ML)
def _feature_vectorizer(node: Node) -> list[Fact]:
    shapes = [fact.known_shape for fact in node.all_data()]
    if any(len(shape) != 2 or shape[0] != shapes[0][0] or shape[1].has_rows for shape in shapes):
        raise RowsMayMix("joins inputs that do not each have the rows on axis 0")
    return [Fact((shapes[0][0], Size(sum(node.attribute("inputdimensions")))))]


@rule("StringNormalizer")
def _string_normalizer(node: Node) -> list[Fact]:
    if node.attribute("stopwords"):
        raise RowsMayMix("drops the rows that are stop words")
    if len(shape := examples_first(node)) != 1:
        raise RowsMayMix("takes only one row")
    return [Fact(shape)]


@rule("Tokenizer", domain="com.microsoft")
def _tokenizer(node: Node) -> list[Fact]:
    return [Fact((*examples_first(node), node.unknown()), filler=node.attribute("pad_value", b""))]


@rule("TfIdfVectorizer")
def _tf_idf(node: Node) -> list[Fact]:
    if node.data().filler in node.attribute("pool_strings", []):
        raise RowsMayMix("counts the filler that pads a row to the longest one")
    return [Fact((_table(node)[0], Size(max(node.attribute("ngram_indexes")) + 1)))]
