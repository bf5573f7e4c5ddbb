# A task in the form of gsm8k. Its rows are model-written, and its paths are from the project's root.
task: sums
dataset_path: json
dataset_kwargs:
  data_files:
    train: examples/tasks/sums_train.jsonl
    test: examples/tasks/sums_test.jsonl
fewshot_split: train
test_split: test
num_fewshot: 2
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs:
  until: ["\n", "Question:"]
  max_gen_toks: 16
  do_sample: false
filter_list:
  - name: last-number
    filter:
      - function: regex
        regex_pattern: "[0-9]+"
        group_select: -1
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1.0
