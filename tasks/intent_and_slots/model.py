"""One encoder with two classifiers: an intent for the utterance, and a slot tag for each position."""

from paddle import Tensor, nn


class IntentAndSlots(nn.Layer):
    """Wraps the backbone of any family."""

    def __init__(self, backbone: nn.Layer, intent_count: int, slot_count: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        self.intent_classifier = nn.Linear(backbone.config.hidden_size, intent_count)
        self.slot_classifier = nn.Linear(backbone.config.hidden_size, slot_count)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the intent logits [batch, intents] and the slot logits [batch, length, slots]."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:  # DistilBERT takes none
            inputs["token_type_ids"] = token_type_ids
        encoded = self.backbone(**inputs)
        # Not every family has a pooler, so the intent is read from the first position itself.
        hidden = self.dropout(encoded[0] if isinstance(encoded, tuple | list) else encoded)
        return self.intent_classifier(hidden[:, 0]), self.slot_classifier(hidden)
