#include "checkpoint/safetensors.hpp"

#include <limits>
#include <random>

#include "scratch_folder.hpp"

namespace tilepipe::checkpoint {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string file_with(const std::string& header, const std::string& data = "") {
  return raw_bytes<std::uint64_t>({header.size()}) + header + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

std::string single(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return "{" + entry("a", dtype, shape, offsets) + "}";
}

/// 1 and -2.5 in each format. The leading byte leaves every one of them misaligned.
std::string valid_file() {
  std::string header = R"({"__metadata__":{"format":"pt"},)" + entry("scalar", "U8", "", "0,1") +
                       "," + entry("empty", "F32", "0,7", "1,1") + "," +
                       entry("bf16", "BF16", "2", "1,5") + "," + entry("f16", "F16", "1,2", "5,9") +
                       "," + entry("f32", "F32", "2,1", "9,17") + "}";
  header.append(8 - header.size() % 8, ' ');
  return file_with(header, "x" + raw_bytes<std::uint16_t>({0x3F80, 0xC020, 0x3C00, 0xC100}) +
                               raw_bytes<float>({1, -2.5}));
}

class Safetensors : public ScratchFolder {
 protected:
  std::string verdict(const std::string& bytes) {
    return verdict_on([&] { return SafetensorsFile(save(bytes)); });
  }

  std::string verdict(const std::string& header, std::size_t data_bytes) {
    return verdict(file_with(header, std::string(data_bytes, '\0')));
  }

  SafetensorsFile open_floats(const std::vector<float>& values) {
    const std::string header =
        single("F32", std::to_string(values.size()), "0," + std::to_string(4 * values.size()));
    return SafetensorsFile(save(file_with(header, raw_bytes(values))));
  }
};

TEST_F(Safetensors, ReadsEveryFormatAtAnyAlignment) {
  SafetensorsFile file(save(valid_file()));
  for (const char* tensor : {"bf16", "f16", "f32"}) {
    EXPECT_THAT(file.read(tensor, DType::kBFloat16), ElementsAre(0x3F80, 0xC020)) << tensor;
    EXPECT_THAT(file.read(tensor, DType::kFloat16), ElementsAre(0x3C00, 0xC100)) << tensor;
  }
  EXPECT_TRUE(file.read("empty", DType::kBFloat16).empty());
  EXPECT_TRUE(file.info("scalar").shape.empty());
}

TEST_F(Safetensors, RoundsTiesToEven) {
  EXPECT_THAT(open_floats({257, 259}).read("a", DType::kBFloat16), ElementsAre(0x4380, 0x4382));
}

TEST_F(Safetensors, RefusesValuesThatAreNotFiniteInTheCallsFormat) {
  SafetensorsFile file = open_floats({1, 70000, std::numeric_limits<float>::quiet_NaN()});
  EXPECT_THAT(verdict_on([&] { file.read("a", DType::kFloat16); }),
              HasSubstr("70000 at element 1, which is too large for fp16"));
  EXPECT_THAT(verdict_on([&] { file.read("a", DType::kBFloat16); }), HasSubstr("nan at element 2"));
}

TEST_F(Safetensors, OpensQuantisedTensorsButDoesNotReadThem) {
  for (const char* dtype : {"F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "I8"}) {
    SafetensorsFile file(save(file_with(single(dtype, "2", "0,2"), "xy")));
    EXPECT_THAT(verdict_on([&] { file.read("a", DType::kBFloat16); }), HasSubstr(dtype));
  }
}

TEST_F(Safetensors, ReportsTruncationAtEveryByte) {
  const std::string whole = valid_file();
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(verdict(whole.substr(0, size)), HasSubstr("truncated")) << size;
  }
}

TEST_F(Safetensors, ReportsAFileThatShrinksWhileOpen) {
  const auto path = save(valid_file());
  SafetensorsFile file(path);
  resize_file(path, file_size(path) - 1);
  EXPECT_THAT(verdict_on([&] { file.read("f32", DType::kBFloat16); }), HasSubstr("truncated"));
}

TEST_F(Safetensors, RefusesHugeHeaderLengths) {
  for (const std::uint64_t length : {100'000'001ULL, 1ULL << 63, ~0ULL - 7, ~0ULL}) {
    EXPECT_THAT(verdict(raw_bytes<std::uint64_t>({length}) + "{}"), HasSubstr("limit")) << length;
  }
  EXPECT_THAT(verdict(raw_bytes<std::uint64_t>({100'000'000}) + "{}"), HasSubstr("truncated"));
}

TEST_F(Safetensors, TensorsMustCoverTheDataExactly) {
  const auto pair = [](const std::string& second_offsets) {
    return "{" + entry("b", "U8", "4", second_offsets) + "," + entry("z", "U8", "4", "0,4") + "}";
  };
  EXPECT_EQ(verdict(pair("4,8"), 8), "accepted");
  EXPECT_EQ(verdict("{}", 0), "accepted");
  EXPECT_THAT(verdict(pair("3,7"), 7), HasSubstr("overlaps"));
  EXPECT_THAT(verdict(pair("0,4"), 4), HasSubstr("overlaps"));
  EXPECT_THAT(verdict(pair("5,9"), 9), HasSubstr("gap"));
  EXPECT_THAT(verdict(single("U8", "4", "1,5"), 5), HasSubstr("gap"));
  EXPECT_THAT(verdict(pair("4,8"), 9), HasSubstr("stray"));
}

TEST_F(Safetensors, SpansMustMatchShapes) {
  EXPECT_THAT(verdict(single("F32", "3", "0,8"), 8), HasSubstr("need 12"));
  EXPECT_THAT(verdict(single("F4", "3", "0,1"), 1), HasSubstr("inside a byte"));
  // Both would wrap around to the empty span that they claim.
  EXPECT_THAT(verdict(single("U8", "4294967296,4294967296", "0,0"), 0), HasSubstr("overflows"));
  EXPECT_THAT(verdict(single("F32", "4611686018427387904", "0,0"), 0), HasSubstr("overflows"));
}

TEST_F(Safetensors, RefusesMalformedEntries) {
  for (const char* shape : {"-1", "1.0", "\"1\"", "[1]", "null", "18446744073709551616"}) {
    EXPECT_THAT(verdict(single("U8", shape, "0,1"), 1), HasSubstr("unsigned integers")) << shape;
  }
  for (const char* offsets : {"", "1", "0,1,1", "1,0", "-1,0"}) {
    EXPECT_THAT(verdict(single("U8", "1", offsets), 1), HasSubstr("data_offsets")) << offsets;
  }
  EXPECT_THAT(verdict(single("u8", "1", "0,1"), 1), HasSubstr("unknown dtype"));
  EXPECT_THAT(verdict(R"({"a":3})", 0), HasSubstr("no dtype"));
  EXPECT_THAT(verdict(R"({"__metadata__":{"step":3}})", 0), HasSubstr("strings"));
  EXPECT_THAT(verdict(R"({"__metadata__":["a"]})", 0), HasSubstr("strings"));
}

TEST_F(Safetensors, RefusesDuplicateKeysHoweverSpelt) {
  for (const char* again : {"a", "\\u0061"}) {
    const std::string header =
        "{" + entry("a", "U8", "1", "0,1") + "," + entry(again, "I8", "1", "0,1") + "}";
    EXPECT_THAT(verdict(header, 1), HasSubstr("duplicate key \"a\""));
  }
}

TEST_F(Safetensors, RefusesBadUtf8) {
  for (const char* name : {"\xFF", "\xC0\xAF", "\xE2\x82", "\xED\xA0\x80", "\\ud800"}) {
    EXPECT_THAT(verdict("{" + entry(name, "U8", "1", "0,1") + "}", 1), HasSubstr("not valid JSON"));
  }
}

TEST_F(Safetensors, RefusesWhatALenientJsonParserWouldSkip) {
  EXPECT_THAT(verdict("\xEF\xBB\xBF{}", 0), HasSubstr("not a JSON object"));
  EXPECT_THAT(verdict("[]", 0), HasSubstr("not a JSON object"));
  EXPECT_THAT(verdict("", 0), HasSubstr("not a JSON object"));
  EXPECT_THAT(verdict(std::string("{}\0x", 4), 0), HasSubstr("zero byte"));
  EXPECT_THAT(verdict("{}{}", 0), HasSubstr("not valid JSON"));
}

TEST_F(Safetensors, RefusesDeepNesting) {
  const std::string nest = std::string(1'000'000, '[') + std::string(1'000'000, ']');
  EXPECT_THAT(verdict(R"({"a":)" + nest + "}", 0), HasSubstr("nested too deeply"));
}

TEST_F(Safetensors, DamagedFilesAreRefusedOrReadWithinTheirBounds) {
  constexpr std::string_view kLetters = "0123456789{}[]\",:-e \\\x80";
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 1500; ++round) {
    std::string bytes = valid_file();
    for (int edit = 0; edit <= round % 3; ++edit) {
      bytes[random() % bytes.size()] = kLetters[random() % kLetters.size()];
    }
    const std::string message = verdict_on([&] {
      SafetensorsFile file(save(bytes));
      EXPECT_EQ(file.read("f32", DType::kBFloat16).size(), 2);
      ++accepted;
    });
    EXPECT_EQ(message.find('\n'), std::string::npos);
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace tilepipe::checkpoint
