"""The last layer of a user's classifier, as a method. `classifier=` selects it."""

from torch import Tensor
from torch.nn.functional import linear, normalize

from sas.backbones.backbone import Backbone, ImageBatch
from sas.backbones.image_classifier import ImageClassifier
from sas.data.classes import LabelSpace
from sas.errors import SasError, format_truncated_list
from sas.methods.method import Method, Scores
from sas.methods.utils import expand_to_label_space, gather_candidate_logits


class LinearHead(Method):
    """Starts as the classifier's own head, with its rows in the order of `classes`. It has no trainable parameters."""

    weight: Tensor  # (class_count, dimension)
    bias: Tensor  # (class_count,)

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Method.Options) -> None:
        assert isinstance(backbone, ImageClassifier)
        super().__init__(backbone, classes, options)
        output_indices = backbone.match_labels(classes)
        self.register_buffer("weight", backbone.head_weight[output_indices])
        self.register_buffer("bias", backbone.head_bias[output_indices])

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        if unseen_names := [class_info.name for class_info in classes if class_info.trained_index is None]:
            raise SasError(
                f"The classifier has no output for {format_truncated_list(unseen_names)}. "
                "Unlike a vision-language model, it can only select among the classes that it was trained on."
            )
        features = self.backbone.frozen_features(images)
        logits = expand_to_label_space(linear(features, self.weight, self.bias), classes)
        return Scores(gather_candidate_logits(logits, candidates), normalize(features))
