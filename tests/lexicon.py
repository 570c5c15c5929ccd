"""A GPT-2 whose weights are set by rule, for the sentences of `calibrate`.

A word's embedding has a coordinate of its own, and a noun's also has its number and its animacy.
Block 3 of 6 adds the mean over the text so far, and no other block does anything. The head reads
the number for is and are, each place for itself, and "I" for am. Nothing reads the animacy.
"""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from experiments.tools.calibrate.sentences import _PREPOSITIONS, BEINGS, PLACES, THINGS

MOVER, NUMBER, ANIMACY = 3, -1, -2
NOUNS = BEINGS + THINGS
_OTHERS = (
    "? The the is are am I will can could sat there faced fell and now And so Then Well , . it"
)
WORDS = [*_OTHERS.split(), *_PREPOSITIONS, *PLACES, *NOUNS, *(f"{noun}s" for noun in NOUNS)]


@torch.no_grad()
def lexicon_model():
    at, width = {word: index for index, word in enumerate(WORDS)}, len(WORDS) + 2
    shape = {"n_embd": width, "n_layer": 6, "n_head": 1, "n_inner": 2, "n_positions": 32}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), **shape, **ends)).eval()
    for name, weights in model.named_parameters():
        weights.fill_("ln_" in name and "weight" in name)
    embedding, head = model.transformer.wte.weight, model.lm_head.weight
    embedding.normal_(0, 0.01, generator=torch.Generator().manual_seed(0))
    embedding += torch.eye(len(WORDS), width)
    for noun in NOUNS:
        forms = [at[noun], at[f"{noun}s"]]
        embedding[forms, NUMBER] = torch.tensor([-0.5, 0.5])
        embedding[forms, ANIMACY] = 0.5 if noun in BEINGS else -0.5
    attention = model.transformer.h[MOVER].attn
    attention.c_attn.weight[:, 2 * width :] = torch.eye(width)
    attention.c_proj.weight += torch.eye(width)
    head[[at["is"], at["are"]], NUMBER] = torch.tensor([-1.0, 1.0])
    head[at["am"], at["I"]] = 1
    for place in PLACES:
        head[at[place], at[place]] = 0.5
    core = Tokenizer(models.WordLevel(at, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return model, PreTrainedTokenizerFast(tokenizer_object=core)
