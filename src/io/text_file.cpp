#include "io/text_file.hpp"

#include <iconv.h>

#include <array>

#include "core/text.hpp"

namespace goldshard {
namespace {

struct Impostor {
  std::string_view signature;
  std::string_view description;
};

constexpr std::string_view web_page = "a web page; download the raw file instead";
constexpr std::array<Impostor, 10> impostors{{
    {"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"},
    {"/annex/objects/", "a git-annex pointer, not the file itself; run `git annex get`"},
    {"PK\x03\x04",
     "a zip archive, as from torch.save, numpy.savez or a spreadsheet; save it as safetensors or "
     "text"},
    {"\x80\x02\x8a\x0a", "a PyTorch pickle; save it as safetensors"},
    {"\x93NUMPY", "a NumPy file; save it as safetensors"},
    {"GGUF", "a GGUF file; use the model's safetensors files"},
    {"\x1f\x8b\x08", "compressed with gzip; unpack it first"},
    {"<!DOCTYPE", web_page},
    {"<!doctype", web_page},
    {"<html", web_page},
}};

// `bytes` starts with a byte-order mark, and has an even size.
std::string from_utf16(std::string bytes) {
  std::string out(bytes.size() / 2 * 3, '\0');
  char* from = bytes.data();
  char* to = out.data();
  std::size_t unread = bytes.size();
  std::size_t room = out.size();
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) throw Error("iconv cannot read UTF-16");
  // Half a surrogate pair stays invalid, which matters anywhere but in a comment.
  while (::iconv(converter, &from, &unread, &to, &room) == static_cast<std::size_t>(-1)) {
    from += 2, unread -= 2;
    *to++ = '\xff', --room;
  }
  ::iconv_close(converter);
  return out.erase(out.size() - room);
}

}  // namespace

std::string read_text(const InputFile& file) {
  refuse_known_impostor(file);
  if (file.size() > max_text_bytes) {
    refuse(file.path().string(), ": has ", file.size(), " bytes, and the limit for a text file is ",
           max_text_bytes);
  }
  std::string contents = file.read(0, file.size());
  const bool marked = contents.starts_with("\xff\xfe") || contents.starts_with("\xfe\xff");
  if (marked && contents.size() % 2 == 0) contents = from_utf16(std::move(contents));
  if (contents.starts_with("\xef\xbb\xbf")) contents.erase(0, 3);
  if (contents.find('\0') != std::string::npos) {
    refuse(file.path().string(), ": has NUL bytes, so it is not text; save it as UTF-8");
  }
  return contents;
}

void refuse_known_impostor(const InputFile& file) {
  const std::string head = file.head(32);
  for (const auto& [signature, description] : impostors) {
    if (head.starts_with(signature)) refuse(file.path().string(), ": is ", description);
  }
}

}  // namespace goldshard
