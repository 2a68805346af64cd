// The little of Foundation that the Metal host uses. objects.cpp implements it.
#pragma once

#define nil nullptr
#define NO false

using BOOL = bool;
using NSInteger = long;
using NSUInteger = unsigned long;

@protocol NSObject
- (BOOL)respondsToSelector:(SEL)selector;
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject>
+ (instancetype)new;
@end

@interface NSString : NSObject
+ (instancetype)stringWithUTF8String:(const char*)characters;
- (const char*)UTF8String __attribute__((objc_returns_inner_pointer));
@end

@interface NSArray<Element> : NSObject
- (Element)firstObject;
@end

@interface NSError : NSObject
- (NSString*)localizedDescription;
@end
