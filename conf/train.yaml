# neo_train/config.py lists every setting with its default. `neo-train train ... --cfg` prints the result.
defaults:
  - schema
  - _self_
  - model: neo_2b  # a model or vision that the command line chooses moves behind the stage, and so outranks it
  - vision: native
  - stage: pretrain

wandb:
  mode: ${oc.env:WANDB_MODE,offline}
