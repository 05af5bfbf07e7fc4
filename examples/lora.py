"""LoRA on MiniLM, for film reviews. It needs `pip install peft transformers`.

Set DATA to a folder with SST-2 (Socher et al., https://nlp.stanford.edu/sentiment) as train.tsv and
dev.tsv. Each line has a sentence, a tab, and 0 or 1.

DATA=sst2 fedwarden simulate --task examples/lora.py --clients a,b,c
fedwarden export simulation/kits/a adapter_model.safetensors --trained-only
"""

import os
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from fedwarden.client import Task

BASE = "sentence-transformers/all-MiniLM-L6-v2"


def make_task(client_name: str) -> Task:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=2)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=32))

    def read(name: str) -> list[dict]:
        lines = Path(os.environ["DATA"], name).read_text("utf-8-sig").splitlines()
        rows = [line.rsplit("\t", 1) for line in lines if line.rstrip().endswith(("\t0", "\t1"))]
        own = rows["abc".index(client_name) :: 3]
        return [{**tokenizer(text, truncation=True), "label": int(label)} for text, label in own]

    return Task(
        model, read("train.tsv"), read("dev.tsv"), collate=DataCollatorWithPadding(tokenizer)
    )
