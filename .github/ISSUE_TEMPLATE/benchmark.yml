name: Benchmark from a real card
description: Tell us whether lorakiln is right on your GPU, and how fast. It needs no model.
title: "Benchmark: "
body:
  - type: markdown
    attributes:
      value: >-
        Close other programs that use the card, and run `lorakiln doctor --full --out report`. For CUDA or ROCm,
        add `--backend cuda` or `--backend rocm`. A failure is as useful as a figure: paste what was printed.
  - type: input
    id: card
    attributes:
      label: Card and memory
      placeholder: RX 6700 XT, 12 GB
    validations:
      required: true
  - type: input
    id: system
    attributes:
      label: System, and the output of `lorakiln --version`
    validations:
      required: true
  - type: textarea
    id: summary
    attributes:
      label: The text of `report/summary.md`
    validations:
      required: true
  - type: input
    id: memory
    attributes:
      label: The card's memory in use during the bench, as the system shows it
      description: From Task Manager, Activity Monitor, nvidia-smi or amdgpu_top. lorakiln does not count the driver's own memory.
  - type: textarea
    id: other
    attributes:
      label: Another trainer on the same card
      description: Its name, its settings and its seconds for a step, if you have them.
