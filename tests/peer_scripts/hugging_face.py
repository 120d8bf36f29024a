"""What a user of transformers, Optimum or sentence-transformers does, with none of our code. Calls come as JSON."""

import json
import sys

import torch
import transformers

TASKS = {
    "SequenceClassification": ("text-classification", {}),
    "TokenClassification": ("token-classification", {"aggregation_strategy": "first"}),
    "QuestionAnswering": ("question-answering", {"max_answer_len": 30}),
}


def onnx_pipeline(folder, head, examples):
    from optimum import onnxruntime

    task, settings = TASKS[head]
    model = getattr(onnxruntime, f"ORTModelFor{head}").from_pretrained(folder)
    predict = transformers.pipeline(task, model=model, tokenizer=folder, **settings)
    if head == "QuestionAnswering":
        return [predict(question=question, context=context) for question, context in examples]
    return predict(
        [dict(zip(("text", "text_pair"), e, strict=True)) if e[1:] else e[0] for e in examples], batch_size=2
    )


def cross_encoder(folder, pairs, backend):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(folder, backend=backend).predict(pairs)


def embed(folder, texts, backend):
    """Return the vectors of `encode`, of `encode_query` and of `encode_document`."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, backend=backend)
    return [encode(texts) for encode in (model.encode, model.encode_query, model.encode_document)]


def on_ids(folder, head, ids, lengths, fresh=None):
    """Return the first output for padded ids. With `fresh` settings, first save a random model of those there."""
    kind = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    if fresh:
        torch.manual_seed(0)
        kind.from_config(transformers.AutoConfig.for_model(**fresh)).save_pretrained(folder)
    mask = torch.arange(len(ids[0])) < torch.tensor(lengths)[:, None]
    with torch.no_grad():
        return kind.from_pretrained(folder).eval()(input_ids=torch.tensor(ids), attention_mask=mask.long())[0]


def token_ids(folder, texts):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]


def run_code(code, folder):
    import contextlib
    import io

    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


def logits(folder, head, texts):
    model, found = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return _logits(model, transformers.AutoTokenizer.from_pretrained(folder), texts)


def saved(how, original, folder, texts):
    """Change a classifier, save it as that library does, and return its logits."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(original)
    if how == "CrossEncoder":
        from sentence_transformers import CrossEncoder

        CrossEncoder(original, activation_fn=torch.nn.Tanh()).save(folder)
    elif how == "Trainer":
        rows = [{**tokenizer(texts[0]), "labels": 0}] * 2
        settings = transformers.TrainingArguments(folder, max_steps=2, learning_rate=0.01, report_to=[], use_cpu=True)
        transformers.Trainer(model, settings, train_dataset=rows).train()
        tokenizer.save_pretrained(folder)  # beside the checkpoint, and not in it
    elif how == "PEFT":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, modules_to_save=["pooler"]))
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    else:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return _logits(model, tokenizer, texts)


def _logits(model, tokenizer, texts):
    with torch.no_grad():
        return [model.eval()(**tokenizer(text, return_tensors="pt"))[0] for text in texts]


results = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
print("\n" + json.dumps(results, default=lambda value: value.tolist()))
