"""The sentence that goes with each of `match`'s decisions."""

from holdback.trace.match.decision import OriginDecision, exact_slopes
from holdback.trace.match.result import OriginCode

_SENTENCES: dict[OriginCode, str] = {
    "mark": "It carries a mark that was drawn from your secret.",
    "exact_copy": "Its weights are your model's, value for value.",
    "close_and_no_base": "Its weights are close to yours, and you state that yours has no base.",
    "holds_your_tuning": "Your tuning changed the weights of {base}. The suspect has {share} of that change, evenly "
    "across its matrices, as a copy does.",
    "lacks_your_tuning": "Your tuning changed the weights of {base}. The suspect has {share} of that change, which is "
    "no more than someone else's fine-tune of it can have.",
    "partly_your_tuning": "Your tuning changed the weights of {base}. The suspect has {share} of that change, but not "
    "in the pattern of a copy. A merge with your model, or a fine-tune on the same data, could do that.",
    "some_matrices_yours": "Your tuning changed the weights of {base}. The suspect lacks most of that change, but has "
    "it in some matrices, or in the embedding or the head. Those may have been taken from your model.",
    "other_models": "The weights that were read are no copy of yours, but the suspect also holds GGUF files, which "
    "were not read. Match each of those too.",
    "nothing_tuned": "Your model's matrices are those of {base}, so they hold nothing of yours to recognise.",
    "changed_too_much": "The suspect was changed by so much more than your tuning that yours cannot be measured in it.",
    "other_weights": "Neither its embedding nor its matrices are a version of yours, in any order or basis tried.",
    "other_width_and_embedding": "It has another width than your model, so only the embeddings could be compared. Its "
    "embedding is not yours, narrowed or widened.",
    "other_width": "It has another width than your model, so no matrix could be compared, and its embedding does not "
    "rule out a copy that was narrowed or widened. Serve it, and match its address.",
    "not_aligned": "Its matrices could not be made to agree with yours, but it could not be shown to be unrelated.",
    "too_little_compared": "Too few of your model's matrices could be compared with it to tell. Serve it, and match "
    "its address.",
    "more_matrices": "It has the matrices of {base} without your tuning, but also others that were not compared, such "
    "as further layers or a LoRA that was not merged. Serve it, and match its address.",
    "adapter_base_unknown": "Your tuning was not found in this adapter, but the model that it was trained on, "
    "which may be yours, is not at hand. Match that model too.",
    "base_not_named": "A public model that yours was tuned from would look much like yours. Name your model's public "
    "base with --base, or state with --no-base that it has none.",
    "base_unusable": "Your model's work cannot be told from its base's: {detail}.",
    "far_from_base": "Your model's weights are far from the base's, so it does not seem to be tuned from that one.",
    "answers_as_yours": "On prompts where your model's next token sets it apart, the server gives the same token.",
    "answers_as_base": "On prompts where your model and its base disagree, the server answers as the base does.",
    "answers_unclear": "There were too few prompts on which your model stands out, or the server's answers were mixed.",
    "answers_as_neither": "It does not answer as your model does, nor as a known base. It may be another model, or a "
    "copy that was tuned further or gets its prompts changed.",
    "server_stopped": "{detail}",
    "text_only": "A file of text can show a mark, and nothing else of where it comes from.",
    "last_layer_only": "A GGUF file shows only the last layer here. Give your model's folder to test its origin.",
}


def explain(decision: OriginDecision, detail: str) -> str:
    """`detail` is the error that the decision refers to, if there is one."""
    base, share = "", ""
    if decision.control:
        base = decision.control.name
        if slopes := exact_slopes(decision.control):
            share = f"{max(slopes[-1].slope, 0):.0%}"
    return _SENTENCES[decision.code].format(base=base, share=share, detail=detail)
