// The torch device "simulated". Its memory is the host's and its kernels are the CPU's, but torch treats it as
// an accelerator: its backward passes run on autograd's device thread, it has its own generator and autocast,
// and it refuses to mix with CPU tensors. Like Apple's MPS, it has no float64.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

// From ATen/autocast_mode.h, which includes all of ATen and would double the time to compile.
namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType device);
Tensor cached_cast(ScalarType dtype, const Tensor& tensor, DeviceType device);
}  // namespace at::autocast

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

// How many times the host would have had to wait for a real device.
std::atomic<int64_t> waits = 0;

// Memory

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(kDevice);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

c10::ScalarType supported(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype != at::kDouble && dtype != at::kComplexDouble, "The simulated device has no float64.");
  return dtype;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                   supported(c10::dtype_or_default(dtype)), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                           supported(c10::dtype_or_default(dtype)));
}

// The CPU's kernel would give a tensor with no memory.
Tensor zero_tensor(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                   std::optional<c10::Device>, std::optional<bool>) {
  return empty(size, dtype, {}, {}, {}, {}).zero_();
}

// A tensor with the layout of `like`, over other memory.
Tensor over(c10::Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Shows one call's tensors to a CPU kernel without copying them, so that views and writes behave as on the CPU.
class HostAliases {
 public:
  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    c10::DataPtr memory(storage.mutable_data(), c10::Device(at::kCPU));
    c10::Storage host({}, storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), /*resizable=*/true);
    return storages_.emplace_back(storage, host).second;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || tensor.device().type() != kType) return tensor;
    for (auto& [device, host] : tensors_)
      if (device.is_same(tensor)) return host;
    return tensors_.emplace_back(tensor, over(to_host(tensor.storage()), DispatchKey::CPU, tensor)).second;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [device, host] : tensors_)
      if (host.is_same(tensor)) return device;
    supported(tensor.scalar_type());
    return over(to_device(tensor.storage()), DispatchKey::PrivateUse1, tensor);
  }

  // A kernel may have resized a tensor, or given it other memory.
  void apply_resizes() {
    for (auto& [device, host] : storages_)
      if (device.data() != host.data()) copy_memory(host, device);
    for (auto& [device, host] : tensors_) {
      auto storage = to_device(host.storage());
      auto* impl = device.unsafeGetTensorImpl();
      if (!storage.is_alias_of(device.storage())) impl->set_storage_keep_dtype(storage);
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  c10::Storage to_device(const c10::Storage& storage) {
    for (auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    c10::Storage device({}, 0, &allocator, /*resizable=*/true);
    copy_memory(storage, device);
    return storages_.emplace_back(device, storage).first;
  }

  static void copy_memory(const c10::Storage& from, const c10::Storage& to) {
    to.set_data_ptr_noswap(allocator.allocate(from.nbytes()));
    to.set_nbytes(from.nbytes());
    if (from.nbytes()) std::memcpy(to.mutable_data(), from.data(), from.nbytes());
  }

  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;
};

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  waits += from.device() != to.device() && !non_blocking;
  HostAliases aliases;
  aliases.to_host(to).copy_(aliases.to_host(from));
  return to;
}

// Random numbers

struct Generator final : at::CPUGeneratorImpl {
  Generator() : CPUGeneratorImpl(/*seed=*/1) {
    device_ = kDevice;
    key_set_ = c10::DispatchKeySet(DispatchKey::PrivateUse1);
  }
  Generator* clone_impl() const override {
    auto* clone = new Generator();
    clone->set_state(*get_state());
    return clone;
  }
};

const at::Generator default_generator = at::make_generator<Generator>();

// While this lives, the CPU's kernels draw the numbers of a generator of the device.
struct DrawingFrom {
  explicit DrawingFrom(at::Generator source) : source(source) { cpu.set_state(source.get_state()); }
  ~DrawingFrom() {
    source.set_state(cpu.get_state());
    cpu.set_state(before);
  }
  at::Generator source, cpu = at::detail::getDefaultCPUGenerator();
  Tensor before = cpu.get_state();
};

// Kernels

IValue map_tensors(const IValue& item, const std::function<Tensor(const Tensor&)>& change) {
  if (item.isTensor()) return change(item.toTensor());
  if (!item.isTensorList() && !item.isOptionalTensorList()) return item;
  auto list = item.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, map_tensors(list.get(at), change));
  return list;
}

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(DispatchKey::CPU) && name.find("sparse") == name.npos,
                              "The simulated device has no kernel for ", name, ".");
  const bool takes_cpu_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  waits += op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !takes_cpu_indices);

  HostAliases aliases;
  at::Generator generator = default_generator;
  for (auto item = stack->end() - op.schema().arguments().size(); item != stack->end(); ++item) {
    if (item->isGenerator()) {
      generator = std::exchange(*item, IValue()).toGenerator();
      TORCH_CHECK(generator.device() == kDevice, "Expected a 'simulated' device type for generator.");
    } else if (item->isDevice()) {
      *item = c10::Device(at::kCPU);
    } else if (item->isStorage()) {
      *item = aliases.to_host(item->toStorage());
    } else {
      const bool may_be_on_cpu = takes_cpu_indices && item->isList();
      *item = map_tensors(*item, [&](const Tensor& tensor) {
        TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || !tensor.dim() || may_be_on_cpu,
                    "Expected all tensors to be on the same device, but ", name, " got simulated:0 and cpu.");
        return aliases.to_host(tensor);
      });
    }
  }
  {
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  }
  aliases.apply_resizes();
  for (auto item = stack->end() - op.schema().returns().size(); item != stack->end(); ++item)
    *item = map_tensors(*item, [&](const Tensor& tensor) { return aliases.to_device(tensor); });
}

template <bool lower_precision>
void run_autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
  const auto dtype = lower_precision ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (auto item = stack->end() - op.schema().arguments().size(); item != stack->end(); ++item)
    *item = map_tensors(*item, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
  op.callBoxed(stack);
}

// What torch asks of any accelerator. This one has one device and one stream, and has always finished its work.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { ++waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++waits; }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    auto memory = allocator.allocate(bytes);
    if (auto kept = std::min(bytes, storage.nbytes())) std::memcpy(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

TORCH_LIBRARY(simulated, library) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  library.def("waits", []() -> int64_t { return waits; });
  library.def("default_generator", []() -> at::Generator { return default_generator; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_efficientzerotensor", zero_tensor);
  library.impl("_copy_from", copy_from);
  // Torch has default kernels for these, so they would not reach the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// Torch would otherwise resolve a conjugate or negative view by a copy, in order to copy it, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (auto name : {"linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "scaled_dot_product_attention"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_autocast<true>>());
  for (auto name : {"layer_norm", "mse_loss", "nll_loss", "cross_entropy_loss"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_autocast<false>>());
}
