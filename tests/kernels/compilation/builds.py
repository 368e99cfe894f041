"""Has Triton list what it would compile for a card that need not be here, and compiles that, wholly or in part."""

import hashlib
import json
from typing import NamedTuple
from unittest.mock import patch

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions, get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_key, get_cache_manager
from triton.runtime.jit import JITFunction

from loramux.kernels.platform import Platform

SHAPES = {"outputs", "inputs"}  # constants that are a weight's size, and no setting


class Footprint(NamedTuple):
    """What one thread block of a kernel needs."""

    shared_memory: int  # in bytes
    tensor_memory: int  # in columns


class Build(NamedTuple):
    """One kernel with one setting, for one architecture."""

    source: ASTSource
    options: CUDAOptions
    target: GPUTarget

    @property
    def constants(self):
        named = ((self.source.fn.arg_names[place[0]], value) for place, value in self.source.constants.items())
        return {name: value for name, value in named if name.lower() not in SHAPES}

    @property
    def types(self):
        return tuple(self.source.signature.values())

    @property
    def variant(self):
        """Builds of one variant have the same types of operand and the same codes and activations."""
        codes = (value for value in self.constants.values() if isinstance(value, str))
        return self.source.name, frozenset(self.types), *codes

    def __str__(self):
        settings = {name: value for name, value in self.constants.items() if value is not None}
        settings |= {name: getattr(self.options, name) for name in ("num_warps", "num_stages", "maxnreg")}
        pointers = dict.fromkeys(each for each in self.types if each.startswith("*"))
        return " ".join([self.source.name, *pointers, *(f"{name}={value}" for name, value in settings.items())])

    def assemble(self):
        """Compile to machine code, as a server does."""
        built = triton.compile(self.source, self.target, self.options.__dict__).metadata
        return Footprint(built.shared, built.tmem_size)

    def allocate(self):
        """Compile only until Triton has laid out the kernel's memory, which takes a third of the time."""
        backend = make_backend(self.target)
        key = get_cache_key(self.source, backend, self.options, {}) + "footprint"
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if not cache.has_file("footprint.json"):
            cache.put(json.dumps(self._lay_out(backend)), "footprint.json")
        with open(cache.get_file("footprint.json")) as saved:
            return Footprint(*json.load(saved))

    def _lay_out(self, backend):
        (source, options, target), context = self, ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(target, options, functions, backend.get_module_map(), context)
        for stage in backend.make_ttir, backend.make_ttgir:
            module = stage(module, {}, options, target.arch)
        first = ir.pass_manager(context)  # the passes with which `make_llir` begins
        passes.ttgpuir.add_combine_tensor_select_and_if(first)
        passes.ttgpuir.add_allocate_warp_groups(first)
        passes.convert.add_scf_to_cf(first)
        passes.gluon.add_inliner(first)
        ptx = get_ptx_version_from_options(options, target.arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(first, target.arch, ptx)
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(first)
        first.run(module, "allocate")
        return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")


class AbsentCard(NamedTuple):
    """Stands where Triton asks the driver what to compile for."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0


def builds_of(card, launch):
    """The distinct builds that `launch(card)` asks for, where every tensor seems to be on that card."""
    found, target = {}, GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)

    def note(kernel, key, signature, device, constants, options, attributes, warmup):
        build = Build(ASTSource(kernel, signature, constants, attributes), options, target)
        found.setdefault((kernel.__name__, build.types, str(build.constants), options), build)

    triton.runtime.driver.set_active(AbsentCard(target))
    with patch.object(JITFunction, "_do_compile", note), patch.object(Platform, "of", lambda _: card):
        launch(card)
    return list(found.values())
