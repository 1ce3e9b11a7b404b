// Each event starts with a stamp, so a consumer can tell which one it has.
#pragma once

#include <omniORB4/CORBA.h>

#include <chrono>
#include <cstring>
#include <stdexcept>

#include "Trade.hh"

using Clock = std::chrono::steady_clock;

inline Clock::duration span(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

inline double seconds(Clock::duration elapsed) { return std::chrono::duration<double>(elapsed).count(); }

constexpr size_t USUAL_SIZE = 256;

struct Stamp {
  size_t supplier;
  size_t number;  // counts from 0 for each supplier
  Clock::time_point sent = Clock::now();
};

inline CORBA::Any make_event(const Stamp& stamp, size_t size = USUAL_SIZE) {
  auto* octets = new CORBA::OctetSeq(size);
  octets->length(size);
  std::memset(octets->get_buffer(), 'x', size);
  std::memcpy(octets->get_buffer(), &stamp, sizeof stamp);
  CORBA::Any event;
  event <<= octets;  // takes ownership
  return event;
}

inline Stamp stamp_of(const CORBA::Any& event) {
  const CORBA::OctetSeq* octets;
  if ((event >>= octets) && octets->length() >= sizeof(Stamp)) {
    Stamp stamp{0, 0, {}};
    std::memcpy(&stamp, octets->get_buffer(), sizeof stamp);
    return stamp;
  }
  const Bench::Trade* trade;
  if (!(event >>= trade)) throw std::runtime_error("a damaged event");
  return {trade->supplier, trade->number, Clock::time_point(Clock::duration(trade->sent))};
}
