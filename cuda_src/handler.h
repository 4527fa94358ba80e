// What the two handlers share.
//
// A call's attributes hold all its code, because it outlives the process in exports and in JAX's compilation cache.
// Two of them guard the rest: `version` names the jaxfold that made the call, and `checksum` is the CRC-32 of every
// other attribute's name and bytes, in the order of the names.

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "xla/ffi/api/ffi.h"

#define RETURN_IF_FAILED(expression) \
  if (ffi::Error error = (expression); error.failure()) return error

namespace ffi = xla::ffi;

// Each library has its own copy of all this, whichever way the two are loaded.
namespace {

using Numbers = ffi::Span<const int64_t>;

char running_version[128];

ffi::Error Damaged(const std::string& why) {
  return ffi::Error::InvalidArgument("jaxfold: this compiled function is damaged: " + why +
                                     ". Export or compile it again from its source.");
}

uint32_t Crc32(uint32_t crc, std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0xedb88320 : 0);
    }
    return table;
  }();
  crc = ~crc;
  for (unsigned char byte : bytes) crc = kTable[(crc ^ byte) & 0xff] ^ (crc >> 8);
  return ~crc;
}

template <typename T>
ffi::Error Read(ffi::Dictionary attributes, std::string_view name, T& into) {
  auto value = attributes.get<T>(name);
  if (!value.has_value()) return Damaged("its attribute `" + std::string(name) + "` is missing or of the wrong type");
  into = *value;
  return ffi::Error::Success();
}

// The version comes first, since another one may have any other attributes.
ffi::Error Verify(ffi::Dictionary attributes) {
  std::string_view version = "of an earlier version", checksum;
  if (Read(attributes, "version", version).failure() || version != running_version) {
    std::string printable(version.substr(0, sizeof running_version));
    for (char& letter : printable) letter = letter >= ' ' && letter <= '~' ? letter : '?';
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                      "jaxfold: this function was compiled by jaxfold " + printable + ", but this is jaxfold " +
                          running_version + ". Export or compile it again, or install the jaxfold that made it.");
  }
  RETURN_IF_FAILED(Read(attributes, "checksum", checksum));
  uint32_t crc = 0;
  for (std::string_view name : attributes) {
    if (name == "checksum") continue;
    std::string_view bytes;
    if (auto text = attributes.get<std::string_view>(name); text.has_value()) {
      bytes = *text;
    } else if (auto numbers = attributes.get<Numbers>(name); numbers.has_value()) {
      bytes = {reinterpret_cast<const char*>(numbers->begin()), numbers->size() * sizeof(int64_t)};
    }
    crc = Crc32(Crc32(crc, name), bytes);
  }
  return checksum == std::to_string(crc) ? ffi::Error::Success() : Damaged("its checksum does not match");
}

// The one `T` for this key, made from `arguments` if there is none. It lives while some executable holds it.
template <typename T, typename... Arguments>
std::shared_ptr<T> Shared(const std::string& key, Arguments... arguments) {
  // Never freed: executables may be destroyed while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& live = *new std::map<std::string, std::weak_ptr<T>>;
  std::lock_guard lock(mutex);
  if (std::shared_ptr<T> found = live[key].lock()) return found;
  std::shared_ptr<T> made(new T(arguments...), [key](T* unused) {
    delete unused;
    std::lock_guard lock(mutex);
    if (auto entry = live.find(key); entry != live.end() && entry->second.expired()) live.erase(entry);
  });
  live[key] = made;
  return made;
}

template <typename State>
ffi::ErrorOr<std::unique_ptr<State>> MakeState(ffi::Dictionary attributes) {
  auto state = std::make_unique<State>();
  ffi::Error error = Verify(attributes);
  if (error.success()) error = state->Parse(attributes);
  if (error.failure()) return ffi::Unexpected(error);
  return state;
}

// The instantiate stage, which runs when an executable is compiled or loaded. The executable owns the `State`.
template <typename State>
XLA_FFI_Error* Instantiate(const char* type_name, XLA_FFI_CallFrame* frame) {
  // XLA first calls this as it registers the handler, and must know the type by then. Python cannot see to that: a
  // starting CPU client takes the waiting handlers before the waiting types.
  static constexpr ffi::TypeInfo kInfo = ffi::MakeTypeInfo<State>();
  if (State::id == XLA_FFI_UNKNOWN_TYPE_ID) {
    if (XLA_FFI_Error* error = ffi::Ffi::RegisterTypeId(frame->api, type_name, &State::id, &kInfo)) return error;
  }
  static auto* handler = ffi::Ffi::BindInstantiate().Attrs().To(MakeState<State>).release();
  return handler->Call(frame);
}

}  // namespace

extern "C" void jaxfold_set_version(const char* version) {
  std::string_view(version).copy(running_version, sizeof running_version - 1);
}
