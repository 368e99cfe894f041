"""LoRA adapters: `peft` reads their folders, `memory` packs and holds them, and `backends` applies them."""
