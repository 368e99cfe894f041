"""An adapter of rank 1 for the tiny model, whose bytes no library's version can change."""

import struct

CONFIG = b'{"peft_type":"LORA","r":1,"lora_alpha":2,"target_modules":["o_proj"],"layers_to_transform":[0]}'
PAIR = (
    b'{"base_model.model.model.layers.0.self_attn.o_proj.lora_A.weight":'
    b'{"dtype":"F32","shape":[1,64],"data_offsets":[0,256]},'
    b'"base_model.model.model.layers.0.self_attn.o_proj.lora_B.weight":'
    b'{"dtype":"F32","shape":[64,1],"data_offsets":[256,512]}}'
)
TEMPLATE = b"{{ messages[0].content }}!"


def safetensors(header, count, step):
    values = struct.pack(f"<{count}f", *((n * step % 17 - 8) / 16 for n in range(count)))
    return len(header).to_bytes(8, "little") + header + values


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
