"""Makes optimised LLVM IR count the instructions that it runs, as a scalar GPU might need them.

An operation on a vector counts once for each element, and a load or a store once. Matrix products
and moves between registers are free. Apple's compiler will differ.
"""

import re

# Unrolled, all of them would take minutes to compile.
KERNELS = re.compile(r"product_\w+_8")
LAST_CHUNK = re.compile(r"add_chunkILi\d+ELb0E")  # a row's partial one, which is outside the loop
FUNCTION = re.compile(r"^(define [^@]*@(\w+)\(.*?\{\n)(.*?)^\}", re.MULTILINE | re.DOTALL)
APART = "convergent nounwind memory(inaccessiblemem: readwrite)"
FREE = re.compile(
    r"phi |bitcast |extractelement |insertelement |shufflevector |freeze |alloca |br label |ret "
    r"|getelementptr [^%]*(%\S+, )?ptr [^%]*%\S+(, i\d+ -?\d+)+$"
    r"|.*@(emulated_multiply|llvm\.lifetime|llvm\.assume)"
)
ONCE = re.compile(r"load |store |getelementptr ")
TERMINATOR = re.compile(r"br |ret |switch |unreachable")


def only_counted_kernels(code):
    """Empties the others. As on a GPU, a shuffle is one instruction, and neither it nor a matrix
    product can change memory.
    """

    def chosen(function):
        head, name, body = function.groups()
        if ("spir_kernel" in head and not KERNELS.fullmatch(name)) or LAST_CHUNK.search(name):
            body = "  ret void\n"
        if "simd_shuffle" in name:
            head = re.sub(r" #\d+", f" noinline {APART}", head)
        return f"{head}{body}}}"

    code = re.sub(
        r"^(declare .*@emulated_multiply.*) #\d+", rf"\1 {APART}", code, flags=re.MULTILINE
    )
    return FUNCTION.sub(chosen, code)


def cost(instruction):
    if FREE.match(instruction):
        return 0
    vector = re.search(r"<(\d+) x ", instruction)
    return int(vector[1]) if vector and not ONCE.match(instruction) else 1


def counting(code):
    def instrumented(function):
        head, name, body = function.groups()
        if "simd_shuffle" in name:
            return function[0]
        lines, count = [], 0
        for line in body.splitlines():
            if found := re.match(r"  (?:%\S+ = )?([a-z].*?)(, !.*)?$", line):
                count += cost(found[1])
                if TERMINATOR.match(found[1]):
                    lines.append(f"  call void @emulated_count_instructions(i32 {count})")
                    count = 0
            lines.append(line)
        return head + "\n".join([*lines, "}"])

    return FUNCTION.sub(instrumented, code) + "declare void @emulated_count_instructions(i32)\n"
