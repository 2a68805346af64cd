"""kapitsa/kapitsa.h as a foreign host declares it. Later releases must work with these layouts."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p

ERROR, OK, IDLE = -1, 0, 1
FINISHES = (None, "stop", "length", "failed")


class LoadOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("drafters", POINTER(c_char_p)),
        ("drafter_count", c_size_t),
        ("no_context_drafter", c_bool),
        ("no_mtp_head", c_bool),
        ("device", c_char_p),
        ("threads", c_int32),
        ("max_context", c_int32),
        ("cache_bytes", c_size_t),
    )


class KvOptions(LoadOptions):
    _fields_ = (("kv", c_char_p),)


class NotingOptions(KvOptions):
    _fields_ = (("device_notes", c_char_p),)


class ReplyOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("max_tokens", c_int32),
        ("top_k", c_int32),
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("seed", ctypes.c_uint64),
        ("repetition_penalty", c_double),
        ("presence_penalty", c_double),
        ("frequency_penalty", c_double),
        ("stop", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("ignore_eos", c_bool),
        ("no_speculation", c_bool),
        ("rows", c_int32),
    )


class Chunk(ctypes.Structure):
    _fields_ = (
        ("reply", c_int64),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("text", c_void_p),
        ("text_size", c_size_t),
        ("finish", c_int),
        ("error", c_char_p),
        ("drafted", c_int32),
        ("accepted", c_int32),
    )


class PredictingOptions(ReplyOptions):
    """With the fields that were added since."""

    _fields_ = (("prediction", c_char_p),)


class SaltedOptions(PredictingOptions):
    _fields_ = (("cache_salt", c_char_p), ("no_prompt_cache", c_bool))


class PredictingChunk(Chunk):
    _fields_ = (("accepted_prediction_tokens", c_int32), ("rejected_prediction_tokens", c_int32))


def declare(path):
    api = ctypes.CDLL(str(path))
    api.kapitsa_open.argtypes = (c_char_p, POINTER(LoadOptions), POINTER(c_void_p))
    api.kapitsa_add.argtypes = (
        c_void_p,
        POINTER(c_int32),
        c_size_t,
        POINTER(ReplyOptions),
        POINTER(c_int64),
    )
    api.kapitsa_step.argtypes = (c_void_p, POINTER(POINTER(Chunk)))
    api.kapitsa_cancel.argtypes = (c_void_p, c_int64)
    for name in ("tokenizer_zlib", "settings_json", "kv", "device", "device_reason"):
        getattr(api, f"kapitsa_{name}").argtypes = (c_void_p, POINTER(c_void_p), POINTER(c_size_t))
    api.kapitsa_close.argtypes = (c_void_p,)
    api.kapitsa_last_error.restype = c_char_p
    return api
