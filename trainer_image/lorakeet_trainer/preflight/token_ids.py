"""Checks the token ids of the prepared dataset against the model's embeddings."""

import numpy as np
from tokenizers import Tokenizer

from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.image_tokens import IMAGE, is_image
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo

_CHUNK = 1 << 22


def check_tokens(
    dataset: TokenDataset, tokenizer_info: TokenizerInfo, embeddings: int, uri: str | None
) -> dict[str, int]:
    """Rejects token ids that have no embedding. Returns the tokenizer's added tokens that are trained on as labels."""
    tokenizer, labelled = Tokenizer.from_str(tokenizer_info.tokenizer_json), np.zeros(embeddings, bool)
    for start in range(0, len(dataset.ids), _CHUNK):
        ids, loss_mask = dataset.ids[start : start + _CHUNK], dataset.loss_mask[start : start + _CHUNK]
        if ids.max() >= IMAGE:
            ids = np.where(is_image(ids), 0, ids)
        if (max_id := int(ids.max())) >= embeddings:
            problem = f"The data or the chat template has the token {tokenizer.id_to_token(max_id)!r} (id {max_id})"
            remedy = "Remove it, or list it in model.addTokens"
            raise JobError(Reason.INVALID_DATA, f"{problem}, but {uri} has only {embeddings} embeddings. {remedy}.")
        labelled[ids[loss_mask > 0]] = True
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return {token.content: token_id for token_id, token in added if token_id < embeddings and labelled[token_id]}
