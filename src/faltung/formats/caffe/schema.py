"""The parts of Caffe's protobuf messages that we read, built at run time from descriptors.

A field is `name:type`, then `*` if it repeats, `#number`, and `=default`. A type with `|` in it
lists the values of an enumeration. Text files name their fields, so only weights need numbers.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD = re.compile(r"(\w+):([\w|]+)(\*)?(?:#(\d+))?(?:=(.+))?")
_SCALARS = ("bool", "double", "float", "int32", "int64", "string", "uint32")

# Forks give other meanings to the numbers of a layer's options, so none of those is read here.
_WEIGHTS = {
    "Net": "layers:V1Layer*#2 layer:Layer*#100",
    "Layer": "name:string#1 blobs:Blob*#7",
    "V1Layer": "layer:V0Layer#1 name:string#4 blobs:Blob*#6",
    "V0Layer": "name:string#1 blobs:Blob*#50",
    "Blob": """num:int32#1 channels:int32#2 height:int32#3 width:int32#4 data:float*#5
        shape:Shape#7 double_data:double*#8""",
    "Shape": "dim:int64*#1",
}

V1_TYPES = """ABSVAL ACCURACY ARGMAX BNLL CONCAT CONTRASTIVE_LOSS CONVOLUTION DATA DECONVOLUTION
    DROPOUT DUMMY_DATA ELTWISE EUCLIDEAN_LOSS EXP FLATTEN HDF5_DATA HDF5_OUTPUT HINGE_LOSS IM2COL
    IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MEMORY_DATA MULTINOMIAL_LOGISTIC_LOSS MVN POOLING
    POWER RELU SIGMOID SIGMOID_CROSS_ENTROPY_LOSS SILENCE SLICE SOFTMAX SOFTMAX_LOSS SPLIT TANH
    THRESHOLD WINDOW_DATA"""

_ENGINE = "engine:DEFAULT|CAFFE|CUDNN"
_PHASE = "phase:TEST|TRAIN"
_POOL = "pool:MAX|AVE|STOCHASTIC"
_LEARNED = "num_output:uint32 weight_filler:Filler bias_filler:Filler"
_PAIRS = " ".join(f"{name}_{axis}:uint32" for name in ("kernel", "stride", "pad") for axis in "hw")
_TRANSFORM = "scale:float mean_file:string crop_size:uint32 mirror:bool"
_SOURCE = f"source:string batch_size:uint32=1 rand_skip:uint32 {_TRANSFORM}"
_BROADCAST = "axis:int32=1 num_axes:int32=1 filler:Filler"

# Each is the message of a layer's field `<key>_param`.
_OPTIONS = {
    "accuracy": "top_k:uint32=1 axis:int32=1 ignore_label:int32",
    "batch_norm": "use_global_stats:bool moving_average_fraction:float eps:float=1e-5",
    "bias": _BROADCAST,
    "concat": "axis:int32=1 concat_dim:uint32",
    "contrastive_loss": "margin:float=1 legacy_version:bool",
    "convolution": f"""{_LEARNED} bias_term:bool=true kernel_size:uint32* stride:uint32*
        pad:uint32* dilation:uint32* {_PAIRS} group:uint32=1 axis:int32=1 force_nd_im2col:bool
        {_ENGINE}""",
    "crop": "axis:int32=2 offset:uint32*",
    "data": f"{_SOURCE} backend:LEVELDB|LMDB force_encoded_color:bool prefetch:uint32",
    "dropout": "dropout_ratio:float=0.5",
    "eltwise": "operation:SUM|PROD|MAX coeff:float* stable_prod_grad:bool",
    "elu": "alpha:float=1",
    "flatten": "axis:int32=1 end_axis:int32=-1",
    "hdf5_data": "source:string batch_size:uint32=1 shuffle:bool",
    "image_data": f"""{_SOURCE} shuffle:bool new_height:uint32 new_width:uint32 is_color:bool=true
        root_folder:string""",
    "inner_product": f"{_LEARNED} bias_term:bool=true axis:int32=1 transpose:bool",
    "input": "shape:Shape*",
    "loss": "ignore_label:int32 normalization:VALID|FULL|BATCH_SIZE|NONE normalize:bool=true",
    "lrn": f"""local_size:uint32=5 alpha:float=1 beta:float=0.75 k:float=1
        norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL {_ENGINE}""",
    "memory_data": "batch_size:uint32=1 channels:uint32 height:uint32 width:uint32",
    # ceil_mode is how the forks that published DenseNet and its like ask for the floor.
    "pooling": f"""{_POOL} kernel_size:uint32* stride:uint32* pad:uint32* {_PAIRS}
        global_pooling:bool round_mode:CEIL|FLOOR ceil_mode:bool=true {_ENGINE}""",
    "power": "power:float=1 scale:float=1 shift:float",
    "prelu": "filler:Filler channel_shared:bool",
    "relu": f"negative_slope:float {_ENGINE}",
    "reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale": f"{_BROADCAST} bias_term:bool bias_filler:Filler",
    "sigmoid": _ENGINE,
    "slice": "axis:int32=1 slice_point:uint32* slice_dim:uint32",
    "softmax": f"axis:int32=1 {_ENGINE}",
    "tanh": _ENGINE,
    "transform": f"{_TRANSFORM} mean_value:float* force_color:bool force_gray:bool",
}

_LAYER = "name:string bottom:string* top:string* include:Rule* exclude:Rule* loss_weight:float* "
_LAYER += " ".join(f"{key}_param:{key}_param" for key in _OPTIONS)
_RATES = "blobs_lr:float* weight_decay:float*"

_TEXT = {
    "Net": """name:string input:string* input_shape:Shape* input_dim:int32* state:State
        layer:Layer* layers:V1Layer* force_backward:bool debug_info:bool""",
    "Layer": f"{_LAYER} type:string param:Param* propagate_down:bool* {_PHASE}",
    "V1Layer": f"""{_LAYER} type:NONE|{"|".join(V1_TYPES.split())} param:string*
        blob_share_mode:STRICT|PERMISSIVE* layer:V0Layer {_RATES}""",
    "V0Layer": f"""name:string type:string {_LEARNED} biasterm:bool pad:uint32 kernelsize:uint32
        group:uint32 stride:uint32 {_POOL} dropout_ratio:float local_size:uint32 alpha:float
        beta:float k:float source:string scale:float meanfile:string batchsize:uint32
        cropsize:uint32 mirror:bool rand_skip:uint32 shuffle_images:bool concat_dim:uint32
        {_RATES}""",
    "Shape": "dim:int64*",
    "State": f"{_PHASE} level:int32 stage:string*",
    "Rule": f"{_PHASE} min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "Param": "name:string share_mode:STRICT|PERMISSIVE lr_mult:float decay_mult:float",
    "Filler": """type:string=constant value:float min:float max:float=1 mean:float std:float=1
        sparse:int32=-1 variance_norm:FAN_IN|FAN_OUT|AVERAGE""",
    **{f"{key}_param": fields for key, fields in _OPTIONS.items()},
}


def _net_class(messages: Mapping[str, str]) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    for title, fields in messages.items():
        message = file.message_type.add(name=title)
        for position, parts in enumerate(_FIELD.findall(fields.replace(" ", "\n")), 1):
            name, kind, repeats, number, default = parts
            field = message.field.add(
                name=name,
                number=int(number or position),
                label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL",
                default_value=default or None,
            )
            if kind in _SCALARS:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            elif "|" in kind:  # The first value is the default.
                values = [{"name": v, "number": n} for n, v in enumerate(kind.split("|"))]
                enum = message.enum_type.add(name=name.title(), value=values)
                field.type, field.type_name = field.TYPE_ENUM, f".caffe.{title}.{enum.name}"
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".caffe.{kind}"
    # A pool of our own cannot clash with the caffe.proto of another library in the process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("caffe.Net"))


@functools.cache
def prototxt() -> Any:
    """The class of a network's description."""
    return _net_class(_TEXT)


@functools.cache
def caffemodel() -> Any:
    """The class of a file of weights."""
    return _net_class(_WEIGHTS)


def chosen(message: Any, field: str) -> str:
    """The name of an enumeration's value."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)
