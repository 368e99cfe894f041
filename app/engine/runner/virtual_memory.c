// An allocator for torch whose memory can be taken from under its addresses. Torch calls it with its own lock held and
// from any thread, so a function in Python, which needs the interpreter's lock too, could deadlock.

#include <Python.h>
#include <cuda.h>

CUresult map_memory(CUdeviceptr address, size_t size, int device) {
    CUmemLocation card = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = card};
    CUmemAccessDesc access = {.location = card, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    CUresult status = cuMemCreate(&memory, size, &properties, 0);
    if (status) return status;
    status = cuMemMap(address, size, 0, memory, 0);
    cuMemRelease(memory);  // so it lasts as long as it is mapped
    if (status) return status;
    status = cuMemSetAccess(address, size, &access, 1);
    if (status) cuMemUnmap(address, size);
    return status;
}

void *allocate_segment(size_t size, int device, CUstream stream) {
    CUcontext context = NULL;
    CUdeviceptr address;
    cuCtxGetCurrent(&context);
    if (!context && !cuDevicePrimaryCtxRetain(&context, device)) cuCtxSetCurrent(context);  // as cudaMalloc does
    if (cuMemAddressReserve(&address, size, 0, 0, 0)) return NULL;
    if (!map_memory(address, size, device)) return (void *)address;
    cuMemAddressFree(address, size);
    return NULL;
}

void free_segment(void *address, size_t size, int device, CUstream stream) {
    cuCtxSynchronize();  // as cudaFree does, on which torch relies
    cuMemUnmap((CUdeviceptr)address, size);  // during a sleep, nothing is mapped
    cuMemAddressFree((CUdeviceptr)address, size);
}

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "virtual_memory"};

PyMODINIT_FUNC PyInit_virtual_memory(void) { return PyModule_Create(&module); }
